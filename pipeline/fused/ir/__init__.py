"""What a step is lowered to: statements on strided views of buffers."""
