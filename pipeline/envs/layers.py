"""An env as a list of layers: the env itself, and then its wrappers from the inside out."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym

WRAPPERS = (gym.Wrapper, gym.vector.VectorWrapper)


def layers_of(env: object) -> list[Any]:
    """List an env and its wrappers, innermost first. The single envs inside a vector env are left out."""
    return [*layers_of(env.env), env] if isinstance(env, WRAPPERS) else [env]


def names_of_layers(test: Callable[[object], bool], env: object) -> list[str]:
    return [type(layer).__name__ for layer in layers_of(env) if test(layer)]


class AddedLayer:
    """Marks the wrappers that rlpipe adds by itself."""


class InsertedLayer(AddedLayer):
    """A wrapper that lies beneath a user's, and so passes on what that reads and sets through `self.env`."""

    env: Any
    _is_built = False

    def __getattr__(self, name: str) -> Any:
        if not self._is_built or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.env, name)

    def __setattr__(self, name: str, value: object) -> None:
        is_own = not self._is_built or name in vars(self) or hasattr(type(self), name)
        if is_own:
            super().__setattr__(name, value)
        else:
            setattr(self.env, name, value)
