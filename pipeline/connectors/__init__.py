"""Stages that convert whole columns between the env's form and the model's."""

__all__: list[str] = []
