"""The config key `middleware`."""

import json
import re
import sys
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import middleware as mw
from middleware import recipes
from pipeline import ConfigError, OnlineRLContext, Role, current_task, declare, load_policy, task
from pipeline.cli.main import main
from pipeline.envs import make_env_manager
from pipeline.kernel.declarations import name_of, role_of
from pipeline.kernel.invocation import invoked
from pipeline.training import composed, resume_run, train
from tests.support import edits
from tests.support.helpers import as_file, config, metrics, rlpipe_process, run
from tests.support.launcher import InProcessLauncher
from tests.support.resumable import assert_resumes_exactly, resumable

BONUS = {"use": "tests.support.edits:bonus", "before": "gae_estimator"}
NOVELTY = {"use": "tests.support.edits:Novelty", "before": "gae_estimator", "kwargs": {"weight": 0.5}}
TINY = {"max_env_step": 16, "env.num_envs": 1, "policy.collect.n_sample": 8, "policy.learn.batch_size": 8}
WARM_UP = {"policy.random_collect_size": 8, "policy.nstep": 1, "policy.learn.update_per_collect": 3}


@pytest.fixture(autouse=True)
def _own_record_of_loaded_configs():
    with invoked():
        yield


def edited(*entries, algorithm="ppo", more=None):
    return config(algorithm, TINY | (WARM_UP if algorithm == "dqn" else {}) | {"middleware": [*entries]} | (more or {}))


def last_context(cfg):
    with composed(cfg) as started:
        started.run()
        return started.ctx


def names(cfg):
    with composed(cfg) as started:
        return [name_of(step) for step in started.middleware]


def stored(run_dir):
    return json.loads(Path(run_dir, "config.json").read_text())


def test_steps_run_at_their_places_in_the_order_of_their_entries():
    after = {"use": edits.bonus, "after": "StepCollector"}
    cfg = edited(
        BONUS | {"kwargs": {"scale": 3}},
        after | {"kwargs": {"scale": 4, "kind": "multiply"}},
        {"use": mw.postprocess, "after": mw.StepCollector, "kwargs": {"function": edits.halved}},
        {"use": "middleware:reward_clipper", "before": "bonus#2", "kwargs": {"limit": 1.5}},
    )
    assert names(cfg)[:6] == ["StepCollector", "bonus", "postprocess", "reward_clipper", "bonus", "gae_estimator"]
    # CartPole pays 1: times 4, halved, clipped to 1.5, plus 3.
    assert last_context(cfg).train_data.reward.tolist() == [4.5] * 8


def test_settings_are_overridden_by_number_and_their_defaults_are_recorded():
    text = "middleware=[dict(use='tests.support.edits:Novelty', before=gae_estimator, kwargs={weight: 1})]"
    train(edited(more={"run_dir": "run"}), [text, "middleware.0.kwargs.weight=2"])
    assert stored("run")["middleware"][0]["kwargs"] == {"weight": 2, "shape": {"width": 4}, "rate": 0.1}
    assert metrics("run")[-1]["weight"] == 2
    with pytest.raises(ConfigError, match="by their numbers, from 0 to 0"):
        edited(BONUS, more={"middleware.1.kwargs.scale": 2})


def test_overrides_reach_into_a_tuple_of_entries_and_leave_the_source_as_it_was():
    entries = (BONUS | {"kwargs": {"scale": 2}}, BONUS)
    cfg = edited(more={"middleware": entries, "middleware.0.kwargs.scale": 3, "middleware.1": NOVELTY})
    assert (cfg.middleware[0].kwargs.scale, cfg.middleware[1].use) == (3, NOVELTY["use"])
    assert entries[0]["kwargs"] == {"scale": 2}


def test_a_step_is_given_the_objects_that_the_recipe_works_on():
    given = {}

    def note(ctx, cfg, policy, env, buffer):
        given.update(cfg=cfg, updates=policy.updates, is_running=not env.closed, rows=len(buffer))

    cfg = edited({"use": note, "after": "OffPolicyLearner"}, algorithm="dqn", more={"eval.every": 100})
    train(cfg)
    assert given == {"cfg": cfg, "updates": 6, "is_running": True, "rows": 16}


def test_nested_steps_run_for_each_env_step_and_each_update_with_both_halves():
    calls = []

    def push_left(ctx):
        ctx.action = np.zeros_like(ctx.action)

    def around_update(ctx):
        before = ctx.train_iter
        yield
        calls.append((before, ctx.train_iter))

    def note_actions(ctx):
        calls.append(ctx.trajectories.action.tolist())

    places = [(push_left, "rolloutor"), (around_update, "trainer"), (note_actions, "data_pusher")]
    train(edited(*({"use": use, "before": target} for use, target in places), algorithm="dqn"))
    assert calls == [[0] * 8, (0, 1), (1, 2), (2, 3), [0] * 8, (3, 4), (4, 5), (5, 6)]


def test_the_warm_up_stays_random_under_a_replaced_inferencer():
    steps = []

    class Noting(mw.inferencer):
        def __call__(self, ctx):
            steps.append(ctx.env_step)
            super().__call__(ctx)

    first = {"use": lambda ctx: None, "before": "inferencer"}
    train(edited(first, {"use": Noting, "replace": "inferencer", "kwargs": {"seed": 0}}, algorithm="dqn"))
    assert steps == list(range(8, 16))


def test_stock_steps_that_replace_themselves_train_the_same():
    replaced_steps = "data_pusher", "trainer", "interaction_evaluator", "StepCollector"
    entries = [{"use": f"middleware:{name}", "replace": name} for name in replaced_steps]
    entries[-1]["kwargs"] = {"random_collect_size": 8}
    evaluating = {"eval.every": 100, "eval.episodes": 1}
    train(plain := edited(algorithm="dqn", more=evaluating))
    train(replaced := edited(*entries, algorithm="dqn", more=evaluating))
    assert metrics(replaced.run_dir) == metrics(plain.run_dir)


def test_a_function_that_replaces_the_pusher_counts_as_filling_the_buffer():
    push = declare(reads=["trajectories"])(lambda ctx, buffer: edits.push(ctx, buffer))
    assert train(edited({"use": push, "replace": "data_pusher"}, algorithm="dqn"))["train_iter"] == 6


def test_in_a_recipe_of_ones_own_a_replaced_step_is_only_closed_and_hooks_follow_the_new_list():
    events = []

    class Old:
        def __call__(self, ctx):
            events.append("old ran")

        on_start = on_iteration_end = on_finish = __call__

        def state_dict(self):
            events.append("old was saved")

        def close(self):
            events.append("old was closed")

    class New:
        def __call__(self, ctx):
            pass

        def on_iteration_end(self, ctx):
            ctx.metrics["seen"] = ctx.env_step

    def recipe(cfg):
        current_task().use(task.serial(Old()))
        recipes.on_policy(cfg)

    train(cfg := edited({"use": New, "replace": "Old"}, more={"recipe": recipe}))
    assert (events, metrics(cfg.run_dir)[-1]["seen"]) == (["old was closed"], 16)


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        (
            BONUS | {"before": "gae"},
            "middleware.0: There is no step 'gae'. The steps are: StepCollector (inferencer, rolloutor), gae_estimator",
        ),
        (BONUS | {"before": "gae_estimater"}, "Did you mean 'gae_estimator'?"),
        (BONUS | {"after": "StepCollector"}, "exactly one of before, after and replace"),
        (BONUS | {"use": "reward_clipper"}, '"middleware:reward_clipper"'),
        (BONUS | {"use": "tests.support.edits:bonsu"}, "middleware.0.use: tests.support.edits has no 'bonsu'"),
        (BONUS | {"use": edits.Shape}, "Give it a method __call__"),
        (BONUS | {"use": recipes.on_policy}, "Make ctx its first argument"),
        (BONUS | {"kwargs": {"scal": 1}}, "middleware.0.kwargs.scal: bonus has no such setting. Did you mean 'scale'?"),
        (BONUS | {"kwargs": {"scale": -1}}, "middleware.0.kwargs.scale: got -1, but it must be greater than or equal"),
        (BONUS | {"kwargs": {"kind": "sub"}}, "it must be 'add' or 'multiply'"),
        (NOVELTY | {"kwargs": {}}, "middleware.0.kwargs.weight: Novelty requires it"),
        (NOVELTY | {"kwargs": {"weight": 1, "rate": 0}}, "kwargs.rate: got 0, but it must be greater than 0"),
        (NOVELTY | {"kwargs": {"weight": 1, "shape": {"widht": 1}}}, "middleware.0.kwargs.shape.widht"),
        (BONUS | {"use": edits.push}, "push takes `buffer`, but no step of this recipe has one"),
        ({"use": edits.bonus, "replace": "rolloutor"}, "Replace the whole collector"),
    ],
)
def test_a_bad_entry_is_refused_before_anything_is_written(entry, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        train(edited(entry))
    assert not Path("runs").exists()


def test_check_shows_the_edited_list_with_roles_and_inner_steps():
    inner = {"use": "middleware:step_counter", "after": "inferencer"}
    shown = CliRunner().invoke(main, ["check", as_file(edited(NOVELTY, inner))]).stdout
    assert "calls:  inferencer, step_counter, rolloutor\n" in shown
    assert re.findall(r"^[23]\. .*", shown, re.MULTILINE) == ["2. Novelty [learner]", "3. gae_estimator [learner]"]


@pytest.mark.parametrize(
    ("place", "role"),
    [
        ({"after": "StepCollector"}, Role.COLLECTOR),
        ({"before": "termination_checker"}, Role.LEARNER),
        ({"replace": "termination_checker"}, Role.ALL),
    ],
)
def test_an_undeclared_step_gets_a_role_from_its_target(place, role):
    with composed(edited({"use": edits.note_node, "kwargs": {"name": "node"}} | place)) as started:
        assert [role_of(step) for step in started.middleware if name_of(step) == "note_node"] == [role]
    assert role_of(edits.note_node) is None


def test_a_script_that_composes_by_hand_is_edited_once():
    cfg = edited(BONUS)
    with task.start(ctx=OnlineRLContext()):
        recipes.on_policy(cfg)
        task.run(1)
        task.run(1)
        assert task.ctx.train_data.reward.tolist() == [2] * 8


def test_a_task_that_does_not_know_the_config_warns(caplog):
    run(mw.PPOFStepCollector(0, None, make_env_manager(edited(BONUS)), 8))
    assert "`middleware` has no effect on this task" in caplog.text


def test_a_step_with_a_state_resumes_to_the_same_bits():
    assert_resumes_exactly(lambda: resumable("ppo", {"middleware": [NOVELTY], "max_env_step": 70}), steps=(45,))


def test_a_resume_may_change_settings_but_not_the_list():
    train(edited(NOVELTY, more={"run_dir": "run"}))
    for override in ["middleware=[]", "middleware.0.before=multistep_trainer", f"middleware={[NOVELTY, BONUS]}"]:
        with pytest.raises(ConfigError, match=r"middleware\.\d\.\w+: the run was made with"):
            resume_run("run", [override])
    with pytest.raises(ConfigError, match=r"middleware\.0\.kwargs\.weight: got 'much'"):
        resume_run("run", ["middleware.0.kwargs.weight=much"])
    resume_run("run", ["middleware.0.kwargs.weight=3", "max_env_step=24"])
    assert (metrics("run")[-1]["weight"], metrics("run")[-1]["calls"]) == (3, 3)
    assert stored("run")["middleware"][0]["kwargs"]["weight"] == 3


def test_a_run_that_was_stored_without_the_key_resumes_but_gets_no_steps():
    train(edited(more={"run_dir": "run"}))
    Path("run/config.json").write_text(json.dumps({k: v for k, v in stored("run").items() if k != "middleware"}))
    with pytest.raises(ConfigError, match=r"middleware\.0\.use"):
        resume_run("run", [f"middleware={[BONUS]}"])
    assert resume_run("run", ["max_env_step=24"])["env_step"] == 24


def test_loading_a_policy_does_not_import_its_runs_middleware(monkeypatch):
    train(edited(BONUS, more={"run_dir": "run"}))
    monkeypatch.delitem(sys.modules, "tests.support.edits")
    load_policy("run")
    assert "tests.support.edits" not in sys.modules


@pytest.mark.long
def test_undeclared_steps_run_on_their_nodes_when_launched():
    note = {"use": "tests.support.edits:note_node", "after": "StepCollector", "kwargs": {"name": "collected_on"}}
    InProcessLauncher()(as_file(edited(NOVELTY, note, more={"run_dir": "run"})), collectors=1)
    last = metrics("run")[-1]
    assert (last["node"], last["collected_on"], last["calls"]) == (0, 1, 2)


def test_direct_replay_refuses_an_undeclared_step_on_the_learner():
    cfg = edited(NOVELTY | {"before": "data_pusher"}, algorithm="dqn", more={"cluster.replay": "direct"})
    assert "Novelty must say what it needs" in InProcessLauncher()(as_file(cfg), code=2).stderr


@pytest.mark.long
def test_a_step_that_the_config_file_defines_works_under_seeds_and_their_resume():
    Path("mine.py").write_text(
        f"def note(ctx, level: int = 1):\n    ctx.metrics['level'] = level\n"
        f"config = {json.loads(json.dumps(edited()))}\n"
        "config['middleware'] = [dict(use=note, before='gae_estimator')]"
    )
    for command in [
        ["train", "mine.py", "--seeds=0", "run_dir=set"],
        ["resume", "set", "middleware.0.kwargs.level=2", "max_env_step=24"],
    ]:
        result = rlpipe_process(*command)
        assert result.returncode == 0, result.stderr
    assert [line["level"] for line in metrics("set/seed_0")] == [1, 2]
