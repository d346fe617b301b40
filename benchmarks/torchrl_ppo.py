"""PPO with Discrete actions, from TorchRL's collector, advantage and loss modules."""

from collections.abc import Iterator
from functools import partial

import torch
from tensordict.nn import TensorDictModule
from torchrl.collectors import Collector
from torchrl.envs import GymEnv, SerialEnv
from torchrl.modules import MLP, ProbabilisticActor, ValueOperator
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE

from benchmarks.workloads import Workload


def iterations(workload: Workload, seed: int) -> Iterator[tuple[int, int]]:
    """The env steps and updates so far, after each iteration."""
    torch.set_num_threads(workload.threads)
    torch.manual_seed(seed)
    env = SerialEnv(workload.envs, partial(GymEnv, workload.env_id, categorical_action_encoding=True))
    layers = partial(MLP, env.observation_spec["observation"].shape[-1], num_cells=list(workload.hidden_sizes))
    actor = ProbabilisticActor(
        TensorDictModule(layers(int(env.action_spec.space.n)), ["observation"], ["logits"]),
        in_keys=["logits"],
        distribution_class=torch.distributions.Categorical,
        return_log_prob=True,
    )
    critic = ValueOperator(layers(1), in_keys=["observation"])
    advantage = GAE(gamma=0.99, lmbda=0.95, value_network=critic)
    loss = ClipPPOLoss(actor, critic, normalize_advantage=True, entropy_bonus=False)
    optimizer, updates = torch.optim.Adam(loss.parameters(), 3e-4), 0
    for number, steps in enumerate(Collector(env, actor, frames_per_batch=workload.collect), 1):
        with torch.no_grad():
            rows = advantage(steps).reshape(-1)
        for _ in range(workload.epochs):
            for picked in torch.randperm(len(rows)).split(workload.batch_size):
                terms = loss(rows[picked])
                optimizer.zero_grad()
                (terms["loss_objective"] + terms["loss_critic"]).backward()
                torch.nn.utils.clip_grad_norm_(loss.parameters(), 0.5)
                optimizer.step()
                updates += 1
        yield number * workload.collect, updates
