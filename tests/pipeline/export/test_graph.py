"""The exported graph acts as the policy does.

Each case runs twice: as the torch module that is traced, and converted to ONNX in ONNX Runtime. A conversion takes a
second or more, so that form is long.
"""

import numpy as np
import pytest
import torch

from pipeline import UsageError
from pipeline.config.algorithms import built_in_schemas
from pipeline.config.schema.common import Family
from pipeline.export.conversion import to_onnx
from pipeline.export.graph import Graph
from pipeline.export.source_policy import source_policy_of
from pipeline.export.verification import actions_of_graph, actions_of_policy, check_acts_alike, sampled_episodes
from pipeline.trained.policy import TrainedPolicy
from pipeline.trained.team import TrainedTeam
from tests.support.helpers import config, policy_for
from tests.support.puzzle_envs import ACTIONS, OBSERVATIONS

STAGES = "policy.connectors.env_to_model"
SINGLE = [each for each, schema in built_in_schemas().items() if schema.family is not Family.MULTI_AGENT]


def echo(**kwargs):
    return {"env.id": "tests.support.puzzle_envs:Echo-v0", "env.kwargs": kwargs}


def legal(**kwargs):
    return {"env.id": "tests.support.puzzle_envs:Legal-v0", "env.kwargs": kwargs}


def graph_of(algorithm, overrides, agent=None, mask=None):
    policy = policy_for(config(algorithm, {"fused": False} | overrides))
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():  # A new policy does much the same everywhere.
        for weight in policy.model.parameters():
            weight.copy_(torch.randn(weight.shape, generator=generator) * 1.5 / weight[0].numel() ** 0.5)
            weight *= 0.1 if weight.ndim == 1 else 1
    trained = TrainedPolicy(policy) if agent is None else TrainedTeam(policy)
    return Graph(source_policy_of(trained, agent, mask))


def assert_the_module_acts_alike(graph):
    @torch.no_grad()
    def run(inputs):
        return [each.numpy() for each in graph(*(torch.from_numpy(inputs[name]) for name in graph.input_names))]

    episodes = sampled_episodes(graph.source)
    got, expected = actions_of_graph(run, graph, episodes), actions_of_policy(graph.source, episodes)
    assert any(len(np.unique(each)) > 1 for each in expected.values())
    for name, wanted in expected.items():
        np.testing.assert_allclose(got[name], wanted, atol=1e-4, strict=True)


def assert_onnx_runtime_acts_alike(graph):
    check_acts_alike(to_onnx(graph), graph, sampled_episodes(graph.source))


@pytest.fixture(params=["torch", pytest.param("onnx", marks=pytest.mark.long)])
def assert_acts_alike(request):
    return assert_the_module_acts_alike if request.param == "torch" else assert_onnx_runtime_acts_alike


@pytest.mark.parametrize("algorithm", SINGLE)
def test_each_algorithm_is_exported(algorithm, assert_acts_alike):
    assert_acts_alike(graph_of(algorithm, {"policy.model.activation": "tanh"}))


@pytest.mark.parametrize("obs", OBSERVATIONS)
def test_each_observation_space_is_exported_in_a_frame_stack(obs, assert_acts_alike):
    stages = [{"type": "frame_stack", "frames": 2}, *(["normalize_observations"] if obs == "nested" else [])]
    assert_acts_alike(graph_of("ppo", echo(obs=obs, action="Box") | {STAGES: stages}))


@pytest.mark.parametrize("action", ACTIONS)
def test_each_action_space_is_exported(action, assert_acts_alike):
    assert_acts_alike(graph_of("ppo", echo(action=action)))


@pytest.mark.parametrize(
    ("algorithm", "overrides", "inputs"),
    [
        ("dqn", legal(where="info"), ["obs", "action_mask"]),
        ("ppo", legal(where="obs", choices=2) | {STAGES: ["frame_stack"]}, None),
        ("discrete_sac", legal(where="obs") | {"policy.model.recurrent": "gru"}, None),
        ("sac", {"policy.model.recurrent": "lstm"}, ["obs", "state"]),
        ("c51", {"policy.model.dueling": True, "policy.model.noisy": True}, ["obs"]),
        ("td3", {STAGES: [{"type": "previous_action_reward", "actions": 2, "rewards": 0}]}, None),
        ("ppo", echo() | {STAGES: ["flatten", "previous_action_reward", "frame_stack"]}, None),
        ("sac", {"policy.model.network": "tests.support.networks:OwnSoftActorCritic"}, ["obs"]),
    ],
)
def test_masks_rnns_histories_and_own_networks_are_exported(algorithm, overrides, inputs, assert_acts_alike):
    graph = graph_of(algorithm, overrides)
    assert_acts_alike(graph)
    assert inputs in (None, graph.input_names)


@pytest.mark.parametrize(
    ("algorithm", "env", "agent", "inputs"),
    [
        ("ippo", {"policy.model.recurrent": "gru"}, "runner_1", ["obs", "state"]),
        ("mappo", {"env.id": "tests.support.game_envs:Unlike"}, "runner_1", ["obs"]),
        ("mappo", {"env.id": "tests.support.game_envs:HighCard"}, "south", ["obs.observation", "obs.action_mask"]),
        (
            "ippo",
            {"env.id": "tests.support.game_envs:HighCard", "env.kwargs.where": "info"},
            "north",
            ["obs", "action_mask"],
        ),
    ],
)
def test_an_agent_of_a_team_is_exported(algorithm, env, agent, inputs, assert_acts_alike):
    graph = graph_of(algorithm, env, agent)
    assert_acts_alike(graph)
    assert sorted(graph.input_names) == sorted(inputs)


def test_the_mask_input_can_be_asked_for_or_left_out():
    assert graph_of("dqn", legal(free_steps=1)).input_names == ["obs"]
    assert graph_of("dqn", legal(free_steps=1), mask=True).input_names == ["obs", "action_mask"]
    assert graph_of("dqn", legal(), mask=False).input_names == ["obs"]
    with pytest.raises(UsageError, match="Drop --mask"):
        graph_of("sac", {}, mask=True)


def test_an_env_that_is_gone_costs_a_warning(caplog):
    policy = policy_for(config("dqn"))
    policy.cfg.env.id = "gone:Gone-v0"
    assert not source_policy_of(TrainedPolicy(policy), None, None).takes_mask
    assert "pass --mask" in caplog.text
