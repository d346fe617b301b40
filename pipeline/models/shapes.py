"""Checks of a network's outputs, for `Policy.check_model`."""

from torch import Tensor


def expect_shape(name: str, output: object, *allowed: tuple[int, ...]) -> None:
    """Raise unless the output is a tensor of one of these shapes."""
    if not isinstance(output, Tensor):
        raise TypeError(f"{name} is a {type(output).__name__}, not a tensor")
    if output.shape not in allowed:
        raise ValueError(f"{name} has shape {list(output.shape)}, not {list(allowed[0])}")


def expect_tuple(outputs: object, *names: str) -> None:
    """Raise unless the outputs are a tuple with an entry for each name."""
    if not isinstance(outputs, tuple | list) or len(outputs) != len(names):
        raise TypeError(f"it did not return the tuple ({', '.join(names)})")


def expect_q_values(q_values: object, *allowed: tuple[int, ...]) -> None:
    """Raise unless a critic has returned a tuple of tensors, each of one of these shapes."""
    if not isinstance(q_values, tuple | list):
        raise TypeError("the critic did not return a tuple, such as (q1, q2)")
    for q in q_values:
        expect_shape("a Q value", q, *allowed)
