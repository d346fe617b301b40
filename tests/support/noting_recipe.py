"""A recipe that wraps a stock one, and notes on each node a hash of the weights after every iteration."""

import hashlib
import json

from middleware import recipes
from pipeline import Role, current_task, declare


def noting(cfg):
    getattr(recipes, cfg.custom.recipe.partition(":")[2])(cfg)
    policy = [each.policy for each in current_task().adopted if hasattr(each, "policy")][-1]

    @declare(role=Role.ALL)
    def note(ctx):
        yield
        weights = b"".join(each.numpy().tobytes() for each in policy.model.state_dict().values())
        first = None if getattr(ctx, "trajectories", None) is None else str(ctx.trajectories.obs[0])
        with open(f"node{current_task().router.node_id}.jsonl", "a") as file:
            print(json.dumps({"weights": hashlib.sha256(weights).hexdigest(), "first": first}), file=file)

    current_task().use(note)
