"""The exchangers in scripts, and in one process."""

from pathlib import Path

import numpy as np
import pytest

import middleware as mw
from pipeline import load_policy, load_policy_state
from tests.support.helpers import ROOT, Scripted, counters, metrics, run, same_tensors
from tests.support.launcher import InProcessLauncher, notes

launch = InProcessLauncher()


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


@pytest.mark.long
@pytest.mark.parametrize("mode", ["sync", "async"])
def test_a_gated_script_with_its_own_options_policy_loop_and_second_task(mode):
    Path("script.py").write_text(GATED)
    launch("script.py", f"cluster.mode={mode}", "--start", "10")
    seen = np.array([each["seen"] for each in notes(0, "seen")])
    assert seen[[0, 3], :, :2].tolist() == [[[10, 10]] * 2, [[100, 100]] * 2]
    assert seen[0, 0, 3] != seen[0, 1, 3]
    if mode == "sync":
        assert seen[:3, 0, :3].tolist() == [[10, 10, 1], [11, 11, 2], [12, 12, 3]]


@pytest.mark.long
def test_a_script_and_its_config_give_one_result_with_the_connectors_statistics():
    settings = ["max_env_step=1400", "policy.connectors.env_to_model=[normalize_observations]", "eval.episodes=1"]
    for name, source in (("script", ROOT / "examples" / "cartpole_dqn.py"), ("config", "cartpole_dqn")):
        launch(source, *settings, "policy.learn.update_per_collect=8", f"run_dir={name}", "log.every=1")
    assert same_tensors(load_policy("script").state_dict(), load_policy("config").state_dict())
    assert [line["eps"] for line in metrics("config")] == pytest.approx([1, 0.04, 0.04])  # By the global step.
    assert load_policy_state("config")["connectors"]["env_to_model.NormalizeObservations"]["obs"]["count"] == 1512


def test_in_one_process_the_exchangers_do_nothing():
    policy = Scripted()
    (ctx,) = run(mw.PPOFStepCollector(0, policy, counters(3), 4), mw.ContextExchanger(), mw.ModelExchanger(policy))
    assert ctx.env_step == 4
