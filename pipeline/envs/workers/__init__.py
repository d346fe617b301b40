"""Where envs run: in the calling thread, in threads of their own, or in worker processes."""

__all__: list[str] = []
