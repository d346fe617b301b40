"""Matches the layers of one algorithm's saved network with those of another's, by their roles."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

Layer = dict[str, Tensor]  # By the tensor's own name, such as `weight`.
_WRAPPERS = ("head", "layers", "network")  # These modules only hold another.
# PPO's critic and IQL's baseline are state values, and a lone network, such as DQN's, is what acts.
_SAME_ROLE = {"critic": "baseline", "baseline": "critic", "actor": "network", "network": "actor"}


@dataclass
class Transfer:
    """Which parts of a network were given another's weights, and which were not, each with the reason."""

    taken: list[str] = field(default_factory=list)
    left: list[str] = field(default_factory=list)


def transfer_weights(
    source: Mapping[str, Tensor], target: Mapping[str, Tensor], *, box_dimensions: int, objection: str | None
) -> Transfer:
    """Copy each of the source's chains of layers into the target's, from the input up to the first that differs.

    Args:
        source: A saved network's state dict.
        target: The state dict of the network to fill in.
        box_dimensions: The size of the Box that both act in, or 0. A Gaussian actor's last layer is then converted.
        objection: Why only an encoder may be taken, if so.
    """
    theirs, ours, result = _chains(source), _chains(target), Transfer()
    encoders = sorted(name for name in theirs.keys() | ours.keys() if "encoder" in name.split("."))
    used = set()
    for name in [*(each for each in encoders if each in ours), *sorted(ours.keys() - {*encoders})]:
        if name not in encoders and not {*encoders} <= {*result.taken}:
            objection = objection or "the encoder before it differs"
        own, other = ours[name], name if name in theirs else _SAME_ROLE.get(name, name)
        if other not in theirs:
            result.left.append(f"{name} (that run has none)")
            continue
        used.add(other)
        problem = objection if name not in encoders else None
        if name == "log_std" and "actor" not in result.taken:
            problem = "the actor differs"
        if name == "actor" and box_dimensions:
            log_std = theirs["log_std"][0]["log_std"] if "log_std" in theirs else None
            theirs[other][-1] = _as_gaussian_head(theirs[other][-1], own[-1], box_dimensions, log_std)
            used.add("log_std")
        count = 0 if problem else _fitting_layers(theirs[other], own)
        for given, layer in zip(theirs[other][:count], own, strict=False):
            for key in given.keys() & layer.keys():
                layer[key].copy_(given[key])
        if count == len(own):
            result.taken.append(name)
            continue
        problem = problem or f"that run's is {_outline(theirs[other])}, and this one's {_outline(own)}"
        result.taken += [f"the first {count} of {len(own)} layers of {name}"] * bool(count)
        result.left.append(f"{'the rest of ' * bool(count)}{name} ({problem})")
    result.left += [f"that run's {name} (this one has none)" for name in theirs if name not in used]
    return result


def _chains(state: Mapping[str, Tensor]) -> dict[str, list[Layer]]:
    """Group a state dict's tensors into layers, and the layers of each `Sequential` into a chain named for its role."""
    chains: dict[str, dict[str, Layer]] = {}
    for key, tensor in state.items():
        *path, leaf = key.split(".")
        if "front" in path:  # Each network that shares the encoder lists it. A team's keys start with a number.
            path = [*path[: int(path[0].isdigit())], "encoder", *path[path.index("front") + 1 :]]
        number = path.pop() if path and path[-1].isdigit() and leaf != "log_std" else ""
        path = [each for each in path if each not in _WRAPPERS] + [leaf] * (leaf == "log_std")
        chains.setdefault(".".join(path) or "network", {}).setdefault(number, {})[leaf] = tensor
    return {name: list(layers.values()) for name, layers in chains.items()}


def _fitting_layers(source: list[Layer], target: list[Layer]) -> int:
    for depth, (given, layer) in enumerate(zip(source, target, strict=False)):
        shared = given.keys() & layer.keys()
        is_last_in_one = (depth == len(source) - 1) != (depth == len(target) - 1)
        is_other_norm = ("running_mean" in given) != ("running_mean" in layer)
        if not shared or is_last_in_one or is_other_norm or any(given[key].shape != layer[key].shape for key in shared):
            return depth
    return len(target)


def _as_gaussian_head(given: Layer, layer: Layer, dimensions: int, log_std: Tensor | None) -> Layer:
    """Convert between a last layer that gives the mean alone, and one that gives the mean and then the log std."""
    if (
        given.keys() != {"weight", "bias"}
        or layer.keys() != given.keys()
        or given["weight"].shape[1:] != layer["weight"].shape[1:]
    ):
        return given
    if (len(given["bias"]), len(layer["bias"])) == (2 * dimensions, dimensions):
        return {key: each[:dimensions] for key, each in given.items()}
    if (len(given["bias"]), len(layer["bias"])) == (dimensions, 2 * dimensions):
        spread = {
            "weight": torch.zeros_like(given["weight"]),
            "bias": -torch.ones(dimensions) if log_std is None else log_std,
        }
        return {key: torch.cat([each, spread[key]]) for key, each in given.items()}
    return given


def _outline(chain: list[Layer]) -> str:
    weights = [layer["weight"] for layer in chain if "weight" in layer and layer["weight"].ndim > 1]
    if not weights:
        return " ".join(str(list(each.shape)) for layer in chain for each in layer.values())
    norms = " with norms" * (len(weights) < len(chain))
    return "-".join(map(str, [weights[0].shape[1], *map(len, weights)])) + norms
