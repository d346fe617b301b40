"""The building blocks of the policies: networks, encoders, action distributions, optimizers and target networks."""

__all__: list[str] = []
