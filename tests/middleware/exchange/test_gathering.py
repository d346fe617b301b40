"""What the exchange does whatever the backend."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import middleware as mw
from middleware.exchange.checks import check_fields_can_travel
from middleware.exchange.merging import merge
from middleware.exchange.messages import CollectedData
from pipeline import OnlineRLContext, Role, WiringError, declare, load_policy, load_policy_state, task
from pipeline.cluster.program import Program
from pipeline.kernel.wiring import check_roles
from pipeline.runs.entry_point import ScriptEntry
from tests.support.helpers import ROOT, Scripted, counters, metrics, run, same_tensors
from tests.support.launcher import PROBE, Launcher, assert_episodes_are_unbroken, notes, with_recipe

launch = Launcher()


def test_case_26_asynchronous_weights_arrive_whole_and_within_the_lag():
    own = "cluster.collectors=[{custom: {sleep: 0}}, {custom: {sleep: 0.05}}]"
    launch(PROBE, "cluster.mode=async", "cluster.max_lag=3", own, "max_env_step=320")
    batches = notes(0, "obs")
    for version, batch in enumerate(batches, 1):
        lows, highs = np.array(batch["seen"]).T
        assert (len(lows), (lows == highs).all(), version - lows.min()) == (8, True, batch["lag"])
    assert max(batch["lag"] for batch in batches) == 3
    assert [0, 0] in [batch["ranks"] for batch in batches]  # The quick one does not wait for the slow one.
    assert_episodes_are_unbroken(batches)


def test_stragglers_are_cut_short_and_collectors_have_settings_of_their_own():
    slow = "{custom: {sleep: 0.1}, env: {num_envs: 1, kwargs: {length: 50}}, policy: {collect: {n_sample: 9}}}"
    launch(PROBE, "cluster.preemptive_threshold=0.5", f"cluster.collectors=[{{}}, {slow}]", "max_env_step=40")
    first, *later = batches = notes(0, "obs")
    assert (first["end_idx"], [notes(node, "pid")[0]["length"] for node in (1, 2)]) == ([1, 3, 12], [5, 50])
    assert all(batch["end_idx"][1] == 3 < batch["end_idx"][2] < 12 for batch in later)
    assert_episodes_are_unbroken(batches)


def test_finish_on_a_collector_reaches_every_node():
    launch(PROBE, "custom.fault=finish")
    assert ([notes(node, "roles")[0]["finish"] for node in range(3)], len(notes(0, "obs"))) == ([True] * 3, 3)


def test_a_run_goes_on_without_a_collector_that_may_not_be_replaced():
    said = launch(PROBE, "custom.fault=SIGKILL", "cluster.max_restarts=0").stderr
    assert ("Going on without it" in said, notes(0, "obs")[-1]["end_idx"]) == (True, [1, 3, 3, 3])


def test_a_collector_whose_env_hangs_is_replaced():
    said = launch(PROBE, "custom.fault=hang", "cluster.timeout=6").stderr
    assert ("has been in one env step" in said, len(notes(0, "obs"))) == (True, 6)


def test_a_script_and_its_config_give_one_result_with_the_connectors_statistics():
    settings = ["max_env_step=1400", "policy.connectors.env_to_model=[normalize_observations]", "eval.episodes=1"]
    for name, source in (("script", ROOT / "examples" / "cartpole_dqn.py"), ("config", "cartpole_dqn")):
        launch(source, *settings, "policy.learn.update_per_collect=8", f"run_dir={name}", "log.every=1")
    assert same_tensors(load_policy("script").state_dict(), load_policy("config").state_dict())
    assert [line["eps"] for line in metrics("config")] == pytest.approx([1, 0.04, 0.04])  # By the global step.
    assert load_policy_state("config")["connectors"]["env_to_model.NormalizeObservations"]["obs"]["count"] == 1512


@pytest.mark.parametrize(
    ("algorithm", "overrides"),
    [
        ("ppo", {"policy.model.network": "tests.support.networks:OwnActorCritic"}),
        (
            "sac",
            {
                "replay.sampler": "prioritized",
                "policy.collect.n_sample": 2,
            },
        ),
    ],
)
def test_several_learners_stay_identical_also_after_a_resume(algorithm, overrides):
    launch(source := with_recipe(algorithm, overrides), "--learners=2", collectors=1)
    budget = json.loads(Path("run/summary.json").read_text())["env_step"]
    assert launch.rlpipe("resume", "run", f"max_env_step={budget + 10}").returncode == 0, source
    first, second = ([each["weights"] for each in notes(node, "weights")] for node in range(2))
    assert (first == second, len(set(first)) == len(first) > 4) == (True, True)


def test_two_learners_make_the_update_that_one_would_and_collectors_have_their_own_seeds():
    source = with_recipe("dqn", {"fused": False, "max_env_step": 140, "replay.sampler": "prioritized"})
    for learners in (2, 1):
        launch(source, f"--learners={learners}", f"run_dir=run{learners}")
        if learners == 2:
            assert notes(2, "first")[0]["first"] != notes(3, "first")[0]["first"]
    one, two = (load_policy(each).state_dict() for each in ("run1", "run2"))
    assert all(np.allclose(one[name], two[name], atol=1e-5) for name in one)


def test_evaluator_nodes_report_the_version_that_they_scored():
    settings = ["max_env_step=4096", "eval.every=1000", "eval.episodes=2", "run_dir=run"]
    launch("cartpole_ppo", "--evaluators=1", *settings, collectors=1)
    scored = [line for line in metrics("run") if "eval_value" in line]
    assert all(line["eval_train_iter"] == line["eval_env_step"] // 256 * 20 <= line["train_iter"] for line in scored)
    assert scored[-1]["eval_env_step"] == 4096
    assert json.loads(Path("run/summary.json").read_text())["eval_value"] == scored[-1]["eval_value"]
    assert load_policy("run", best=True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([PROBE, "custom.undeclared=true"], "<lambda> (step 6) has no role"),
        (["cartpole_ppo", "cluster.collectors=[{}]"], "1 entries for 2 collectors"),
        (
            ["cartpole_ppo", "cluster.collectors=[{}, {policy: {gamma: 0.5}}]"],
            "collectors[1]: policy.gamma can't differ",
        ),
        (["cartpole_ppo", "cluster.replay=direct"], "needs a data_pusher"),
        (["cartpole_ppo", "--address=somewhere:1"], "has no use for one"),
        ([PROBE, "--learners=2"], "only the stock policies"),
    ],
)
def test_bad_input_is_refused_before_a_run_directory_is_made(arguments, message):
    said = launch(*arguments, "run_dir=run", code=2).stderr
    assert (message in said, "Traceback" in said, Path("run").exists()) == (True, False, False), said


GATED = """
import json, sys
import numpy as np, torch
import middleware as mw
from pipeline import OnlineRLContext, Role, task
from pipeline.runs.entry_point import ScriptEntry
from tests.support.helpers import counters

torch.manual_seed(0)

class Own:
    def __init__(self, start):
        self.log_std, self.tables, self.calls = torch.nn.Parameter(torch.tensor(start)), [np.full(1, start)], 0

    def collect(self, obs):
        self.calls += 1
        seen = [self.log_std.item(), self.tables[0].item(), self.calls, torch.rand(()).item()]
        return {"action": [0], "seen": [seen]}

    def reset(self, env_ids):
        pass

    def learn(self, batch):
        self.log_std.data += 1
        self.tables[0] += 1
        note(seen=batch.seen.tolist())

def note(**record):
    with open(f"node{task.router.node_id}.jsonl", "a") as file:
        print(json.dumps(record), file=file)

for start in (float(sys.argv[2]), 100.0):
    policy = Own(start)
    with task.start(ctx=OnlineRLContext()):
        task.use(mw.ContextExchanger()).use(mw.ModelExchanger(policy) if start == 100 else task.void())
        if task.has_role(Role.COLLECTOR):
            task.use(mw.PPOFStepCollector(0, lambda: policy, counters(3), 2))
        if task.has_role(Role.LEARNER):
            task.use(mw.concat_episodes).use(mw.trainer(None, policy))
        while task.ctx.train_iter < 3:
            task.run(1)
"""


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_a_gated_script_with_its_own_options_policy_loop_and_second_task(mode):
    Path("script.py").write_text(GATED)
    launch("script.py", f"cluster.mode={mode}", "--start", "10")
    seen = np.array([each["seen"] for each in notes(0, "seen")])
    assert seen[[0, 3], :, :2].tolist() == [[[10, 10]] * 2, [[100, 100]] * 2]
    assert seen[0, 0, 3] != seen[0, 1, 3]
    if mode == "sync":
        assert seen[:3, 0, :3].tolist() == [[10, 10, 1], [11, 11, 2], [12, 12, 3]]


def test_fields_that_cannot_cross_between_nodes_are_refused():
    collector = mw.PPOFStepCollector(0, Scripted(), counters(3), 4)
    with pytest.raises(WiringError, match="one step of one collector"):
        check_fields_can_travel([collector, declare(role=Role.LEARNER, reads=["obs"])(lambda ctx: None)])
    with pytest.raises(WiringError, match="run after the collectors'"):
        check_fields_can_travel([declare(role=Role.LEARNER, writes=["collect_kwargs"])(lambda ctx: None), collector])


def test_a_chain_with_two_roles_is_refused():
    learner, collector = (declare(role=role)(lambda ctx: None) for role in (Role.LEARNER, Role.COLLECTOR))
    check_roles([task.serial(learner, learner)])
    with pytest.raises(WiringError, match="one by one"):
        check_roles([task.serial(learner, collector)])


def test_in_one_process_the_exchangers_do_nothing():
    policy = Scripted()
    (ctx,) = run(mw.PPOFStepCollector(0, policy, counters(3), 4), mw.ContextExchanger(), mw.ModelExchanger(policy))
    assert ctx.env_step == 4


def test_pieces_merge_by_lane_and_stack_by_collector():
    def piece(collector, numbers, end_idx):
        return CollectedData(collector, trajectories={"number": np.array(numbers)}, end_idx=end_idx)

    ctx = OnlineRLContext()
    merge(ctx, [piece(2, [20], [0]), piece(0, [0, 5], [0, 1]), piece(0, [1, 6], [0, 1])], {0: 2, 1: 1, 2: 1})
    assert (ctx.trajectories.number.tolist(), ctx.trajectory_end_idx) == ([0, 1, 5, 6, 20], [1, 3, 3, 4])
    mw.stack_collectors(ctx)
    assert ctx.train_data.number.tolist() == [[0, 1, 5, 6], [0] * 4, [20, 0, 0, 0]]
    assert ctx.train_data.mask.sum(1).tolist() == [4, 0, 1]


def test_shipped_code_runs_where_the_project_is_not(monkeypatch, tmp_path):
    Path("project/parts").mkdir(parents=True)
    Path("project/parts/shipped_part.py").write_text("WORD = 'arrived'")
    Path("project/main.py").write_text(
        f"from parts.shipped_part import WORD\nopen({str(tmp_path / 'said')!r}, 'x').close()"
    )
    monkeypatch.chdir("project")
    program = Program(ScriptEntry(str(Path("main.py").resolve()))).for_follower({}, with_code=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", list(sys.path))
    shutil.rmtree("project")
    program.run()
    assert (tmp_path / "said").exists()
