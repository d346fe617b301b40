"""Finds out what a user's subclass, or code that has patched an instance, has changed."""

from collections.abc import Collection
from functools import cache

from pipeline.kernel.errors import log

UPDATE_METHODS = frozenset(
    {
        "update",
        "update_arguments",
        "update_targets",
        "loss",
        "row_losses",
        "critic_loss",
        "policy_loss",
        "update_temperature",
    }
)
# Overriding these leaves the greedy action and the value as they are.
LEARNING_METHODS = UPDATE_METHODS | {
    *("collect", "explore", "reset", "set_step", "state_dict", "load_state_dict", "check_model", "learn"),
    *("training_rows", "build_learner", "continues_epochs", "importance_ratio", "estimated", "reported"),
}
# Private methods that subclasses were known to override, and the public hooks that have taken their place.
_RENAMED = {
    "_expected": "q_values",
    "_row_losses": "row_losses",
    "_stock_network": "build_model",
    "_check_network": "check_model",
    "_build_learner": "build_learner",
}
_REPLACED = {
    **dict.fromkeys(["_autograd_update", "_choose", "_worth", "_bonus", "_q_taken", "_entropy_goal"], "update"),
    "_configure": "setup",
    "_actor_outputs": "actor_outputs",
    "_explore": "explore",
    "_exploit": "best_action",
    "_training_rows": "training_rows",
    "_critic_penalty": "critic_loss",
    "_target_noise": "update_arguments",
    **dict.fromkeys(["_evaluated", "_weighed", "_with_value_and_entropy"], "loss"),
}


def built_in_class_of(policy_class: type) -> type:
    """Return the class itself if it is built in, and else the nearest built-in class that it extends."""
    return next(each for each in policy_class.__mro__ if each.__module__.startswith("pipeline."))


def overridden_methods(policy: object, base: type, ignored: Collection[str] = ()) -> set[str]:
    """Name the methods of `base` that are others on this policy, by its class or by an assignment to it."""
    methods = {name for name in dir(base) if name[0] != "_" and callable(getattr(base, name))} - {*ignored}
    methods -= {name for name in methods if isinstance(getattr(base, name), type)}
    return {name for name in methods if name in vars(policy) or getattr(type(policy), name) != getattr(base, name)}


def has_built_in_update(policy: object) -> bool:
    """Tell whether an update runs none but rlpipe's own code."""
    return UPDATE_METHODS.isdisjoint(vars(policy)) and _has_built_in_update(policy.__class__)  # type: ignore[arg-type]


@cache
def _has_built_in_update(policy_class: type) -> bool:
    built_in = built_in_class_of(policy_class)
    return all(getattr(policy_class, name, None) is getattr(built_in, name, None) for name in UPDATE_METHODS)


def follow_private_overrides(subclass: type) -> None:
    """Have an override of a renamed private method take effect, and warn of one that can't."""
    own = dict(vars(subclass))
    for old, new in _RENAMED.items():
        if new in own:
            setattr(subclass, old, own[new])
        elif old in own and hasattr(subclass, new):
            setattr(subclass, new, own[old])
    if built_in_class_of(subclass).__name__ != "Policy":
        for old in own.keys() & _REPLACED.keys():
            log.warning("%s.%s is never called by rlpipe. Override %s.", subclass.__name__, old, _REPLACED[old])
