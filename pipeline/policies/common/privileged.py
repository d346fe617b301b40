"""Hides the parts of an observation that `policy.model.actor_keys` leaves out from the actor."""

from collections.abc import Collection

from gymnasium import spaces
from torch import Tensor, nn

from pipeline.config.schema.learning import ModelSettings
from pipeline.connectors import Connectors, Flatten
from pipeline.data import trees
from pipeline.data.batch import Batch
from pipeline.data.spaces import Space, allocate
from pipeline.kernel.errors import ConfigError
from pipeline.models.encoders import Encoder


def hidden_paths(settings: ModelSettings, space: Space) -> set[str]:
    """Return the dotted paths of the env's observation parts that only the critic sees."""
    if not (keys := settings.get("actor_keys")):
        return set()
    if not isinstance(space, spaces.Dict):
        raise ConfigError(f"policy.model.actor_keys: this takes a Dict observation, but the env's is {space}.")
    paths = _leaf_paths(space)
    if unknown := [key for key in keys if not any(_is_under(path, key) for path in paths)]:
        raise ConfigError(
            f"policy.model.actor_keys: the observation has no {unknown[0]!r}. It has: {', '.join(paths)}."
        )
    return {path for path in paths if not any(_is_under(path, key) for key in keys)}


def paths_in(space: Space, hidden: Collection[str], env_space: Space) -> set[str]:
    """Find the hidden parts in a space that connector stages have made, which may have nested them under `obs`."""
    present = set(_leaf_paths(space))
    for prefix in ("obs.", ""):
        if {prefix + path for path in _leaf_paths(env_space)} <= present:
            return {prefix + path for path in hidden}
    raise ConfigError(
        "policy.model.actor_keys: a connector stage has merged or renamed the observation's parts, so the actor's "
        "can't be told apart. Do that in an env wrapper instead."
    )


def visible_features(hidden: Collection[str], env_space: Space, connectors: Connectors, encoder: Encoder) -> list[int]:
    """List the columns of the encoder's features that come from no hidden part."""
    *_, flatten = (None, *(each for each in connectors.env_to_model.active_stages if isinstance(each, Flatten)))
    if flatten is None or flatten.input_space is None:
        raise ConfigError("policy.model.actor_keys: this needs the stage Flatten, which is among the defaults.")
    hidden = paths_in(flatten.input_space, hidden, env_space)
    sources = [
        *(flatten.image_paths[int(name.removeprefix("image"))] for name in encoder.image_columns),
        *flatten.vector_paths,
    ]
    if len(sources) != encoder.width:
        raise ConfigError(
            "policy.model.actor_keys: a connector stage after Flatten changes the columns. Put it before."
        )
    return [column for column, path in enumerate(sources) if path not in hidden]


def without(space: Space, hidden: Collection[str], prefix: str = "") -> Space:
    """Return a Dict space without these parts."""
    if not isinstance(space, spaces.Dict):
        return space
    kept = {
        key: without(part, hidden, f"{prefix}{key}.")
        for key, part in space.items()
        if not set(_leaf_paths(part, prefix + key)) <= set(hidden)
    }
    if leaked := [path for path in _leaf_paths(spaces.Dict(kept), prefix.rstrip(".")) if path in hidden]:
        raise ConfigError(f"policy.model.actor_keys: {leaked[0]} is in a Tuple, which is shown or hidden as a whole.")
    return spaces.Dict(list(kept.items()))


def actors_space(settings: ModelSettings, space: Space, mask_key: str | None) -> Space:
    """Return the env's observation space without the top-level parts that acting has no use for."""
    if not (isinstance(space, spaces.Dict) and (hidden := hidden_paths(settings, space))):
        return space
    unused = {path for path in hidden if mask_key not in path.split(".")}
    return spaces.Dict([(key, part) for key, part in space.items() if not set(_leaf_paths(part, key)) <= unused])


class OnParts(nn.Module):
    """Runs an encoder on those parts of a Dict observation that `space` has."""

    def __init__(self, space: Space, encoder: nn.Module) -> None:
        super().__init__()
        self.encoder, self._layout = encoder, allocate(space, 0)

    def forward(self, obs: Batch) -> Tensor:
        features: Tensor = self.encoder(Batch(_picked(self._layout, obs)))
        return features


def _picked(layout: trees.Tree, obs: trees.Tree) -> trees.Tree:
    return {key: _picked(part, obs[key]) for key, part in layout.items()} if type(layout) is dict else obs


def _leaf_paths(space: Space, path: str = "") -> list[str]:
    return [each for each, _ in trees.leaves(allocate(space, 0), path)]


def _is_under(path: str, key: str) -> bool:
    return f"{path}.".startswith(f"{key}.")
