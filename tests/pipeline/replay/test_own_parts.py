"""Users' samplers, storages, writers and units: in configs, in copies and files, and in whole runs."""

import copy
import multiprocessing
import pickle
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pytest

from pipeline import ConfigError, UsageError, load_config, load_policy, replay
from pipeline.data.batch import to_arrays
from pipeline.replay import Draw, ReplayBuffer, saving
from pipeline.runs.json_files import read_json, write_json
from tests.support.helpers import config, python, trained
from tests.support.own_parts import HERE, Counting, EveryNth, Picky, Recent, Scaled, Shifted, Tagged
from tests.support.resumable import assert_resumes_exactly, resumable

BUILDS = {
    "subclasses": dict(
        sampler=Counting(5, alpha=0.3), unit=Shifted(2, 0.5, 100), writer=Picky(most=50), storage=Tagged(tag=7)
    ),
    "from the bases": dict(sampler=Recent(2), storage=Scaled(3)),
    "a writer": dict(writer=EveryNth(3)),
}


def steps(start, stop):
    return {"reward": np.arange(start, stop, dtype=np.float32), "terminated": np.zeros(stop - start, bool)}


def work(buffer, start=0):
    buffer.end_episodes()
    buffer.extend(steps(start, start + 7))
    return [to_arrays(buffer.sample(6)) for _ in range(4)]


def classes(buffer):
    return [type(part) for part in (buffer.storage, buffer.writer, buffer.sampler, buffer.unit)]


def saved_and_opened(buffer):
    buffer.save("saved")
    return ReplayBuffer.from_saved("saved")


@pytest.mark.parametrize("build", BUILDS)
@pytest.mark.parametrize(
    "twin_of", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), saved_and_opened]
)
def test_a_part_stays_itself_with_its_options_and_state(build, twin_of):
    work(buffer := ReplayBuffer(10, **BUILDS[build]))
    twin = twin_of(buffer)
    assert classes(twin) == classes(buffer)
    assert {type(part) for part in BUILDS[build].values()} <= set(classes(twin))
    np.testing.assert_equal(work(twin, 7), work(buffer, 7))


def test_the_options_of_subclasses_take_effect():
    buffer = ReplayBuffer(10, **BUILDS["subclasses"])
    buffer.extend(steps(4, 5))
    sample = buffer.sample(1)
    assert (sample.reward.item(), sample["count"].item(), sample.tag.item(), buffer.sampler.alpha) == (104, 5, 7, 0.3)
    with pytest.raises(ValueError, match="too rich"):
        ReplayBuffer(10, writer=Picky(most=3)).extend(steps(4, 5))


def test_local_subclasses_of_a_tensor_storage_and_of_episodes_stay_themselves():
    class Table(replay.TensorStorage):
        pass

    class Endless(replay.Episodes):
        pass

    buffer = ReplayBuffer(storage=Table(steps(0, 3)), episodes=Endless(), unit=replay.NStep(2, 1))
    for twin in (copy.deepcopy(buffer), saved_and_opened(buffer)):
        assert (type(twin.storage), twin.expand([0, 1, 2]).reward.tolist()) == (Table, [1, 3, 2])
        assert twin.state_dict()["parts"]["episodes"]["type"].endswith("Endless#1")


def test_a_mapped_file_keeps_a_parts_arrays_and_refuses_its_parent():
    parts = BUILDS["subclasses"] | {"storage": Tagged("disk")}
    buffer = ReplayBuffer(10, **parts)
    buffer.extend(steps(0, 1))
    buffer.sample(1)
    buffer.close()
    with pytest.raises(UsageError, match=r"replay\.sampler is 'built in', but was 'Counting'"):
        ReplayBuffer(10, **parts | {"sampler": replay.PrioritizedSampler(alpha=0.3)})
    assert ReplayBuffer(10, **parts).sample(1)["count"].item() == 10


def sample_once(buffer):
    sample = buffer.sample(1)
    assert (sample.reward.item(), sample.tag.item()) == (100, 7)


@pytest.mark.long
def test_another_process_gets_the_same_parts_and_shares_their_arrays():
    buffer = ReplayBuffer(10, shared=True, **BUILDS["subclasses"])
    buffer.extend(steps(0, 1))
    child = multiprocessing.get_context("spawn").Process(target=sample_once, args=(buffer,))
    child.start()
    child.join(120)
    assert (child.exitcode, buffer.sample(1)["count"].item()) == (0, 10)


def test_a_subclass_goes_on_from_a_state_that_names_its_parent_as_version_1_did():
    class Older(replay.PrioritizedSampler):
        pass

    work(buffer := ReplayBuffer(10, sampler=replay.PrioritizedSampler()))
    state = copy.deepcopy(buffer.state_dict())
    for role in ("storage", "writer", "sampler", "unit"):
        del state["memory"]["notes"]["structure"][role]
    del state["format_version"], state["own"], state["columns"]
    (other := ReplayBuffer(10, sampler=Older())).load_state_dict(state)
    np.testing.assert_equal(work(other, 7), work(buffer, 7))
    with pytest.raises(UsageError, match=r"format version 3.*Upgrade"):
        other.load_state_dict(state | {"format_version": 3})


def test_a_state_whose_array_has_another_shape_is_refused():
    @dataclass
    class Remembering(replay.UniformSampler):
        length: int = 2

        def attach(self, memory, writer, episodes):
            super().attach(memory, writer, episodes)
            self.last = memory.array("last", (self.length,), np.int64)

    with pytest.raises(UsageError, match=r"'last' has the shape \[3\], but had \[2\]"):
        ReplayBuffer(4, sampler=Remembering(3)).load_state_dict(ReplayBuffer(4, sampler=Remembering).state_dict())


def save_naming(role, settings, **parts):
    work(buffer := ReplayBuffer(10, **parts))
    state = buffer.state_dict()
    state["parts"][role] = settings
    saving.write_state("saved", state)


def test_rows_and_priorities_load_into_other_parts_without_the_saved_samplers_class():
    save_naming("sampler", {"type": "gone:Sampler"}, sampler=Counting())
    buffer = ReplayBuffer(8, writer=EveryNth(3), sampler=replay.PrioritizedSampler())
    buffer.load("saved")
    assert (buffer.live_slots().tolist(), set(buffer.sample(99).reward.tolist())) == ([5, 6, 7], {0, 3, 6})
    assert len(ReplayBuffer.from_saved("saved", sampler=Recent)) == 7


@pytest.mark.parametrize("name", ["pathlib:Path", f"{HERE}:Recent", "tests.support.helpers:trained"])
def test_a_saved_name_that_is_no_subclass_of_the_base_is_refused_by_name(name):
    save_naming("storage", {"type": name})
    for trust in (False, True):
        with pytest.raises(UsageError, match=rf"replay\.storage: '?{name}"):
            ReplayBuffer.from_saved("saved", trust=trust)
    with pytest.raises(UsageError, match=name):
        ReplayBuffer(20).load("saved")


def test_a_module_inside_a_saved_buffer_is_imported_only_with_trust():
    save_naming("sampler", {"type": "saved.inside:Mine"})
    code = "open('imported', 'w').close()\nfrom pipeline.replay import UniformSampler\nclass Mine(UniformSampler): pass"
    Path("saved/inside.py").write_text(code)
    with pytest.raises(UsageError, match=r"'saved\.inside:Mine' is inside"):
        ReplayBuffer.from_saved("saved")
    assert not Path("imported").exists()
    assert type(ReplayBuffer.from_saved("saved", trust=True).sampler).__name__ == "Mine"


def test_a_saved_buffer_cannot_choose_where_a_file_is_made():
    save_naming("storage", {"type": "memmap", "path": "elsewhere"})
    assert (len(ReplayBuffer.from_saved("saved")), Path("elsewhere").exists()) == (7, False)


def test_expand_gives_n_step_rows_where_indexing_gives_single_steps():
    buffer = ReplayBuffer.from_config(config("dqn", {"policy.nstep": 3, "policy.gamma": 0.5}))
    slots = buffer.extend(steps(1, 5))
    batch = buffer.expand(slots)
    assert batch.reward.tolist() == [1 + 2 / 2 + 3 / 4, 2 + 3 / 2 + 4 / 4, 3 + 4 / 2, 4]
    assert (batch.discount.tolist(), batch.index.tolist()) == ([1 / 8, 1 / 8, 1 / 4, 1 / 2], [0, 1, 2, 3])
    assert buffer[slots].reward.tolist() == [1, 2, 3, 4]
    with pytest.raises(IndexError):
        buffer.expand([4])


def test_expanded_sequences_have_their_time_axis_and_take_priorities():
    buffer = ReplayBuffer(9, sampler=replay.PrioritizedSampler(), unit=replay.Sequence(2, layout="batch_time"))
    buffer.extend(steps(0, 4))
    batch = buffer.expand([2, 0])
    buffer.update_priorities(batch, batch.reward)
    assert (batch.reward.tolist(), buffer.priorities([2, 0]).tolist()) == ([[2, 3], [0, 1]], [3, 1])


def test_a_subclass_of_the_uniform_sampler_is_told_of_writes_and_can_add_columns():
    class Listening(replay.UniformSampler):
        def written(self, slots, priorities):
            self.newest = slots[-1]

    class Weighing(replay.UniformSampler):
        def draw(self, batch_size, stream):
            return Draw(super().draw(batch_size, stream).slots, {"priority_weight": np.full(batch_size, 0.5)})

    work(buffer := ReplayBuffer(9, sampler=Listening))
    assert buffer.sampler.newest == 6
    assert work(ReplayBuffer(9, sampler=Weighing))[0]["priority_weight"].tolist() == [0.5] * 6


@pytest.mark.parametrize(
    ("result", "message"),
    [(Draw(np.array([8])), "slot 8, which holds no row"), (Draw(np.ones(1)), "integers"), ([0], r"Draw\(slots\)")],
)
def test_a_bad_draw_is_refused(result, message):
    class Bad(replay.Sampler):
        def draw(self, batch_size, stream):
            return result

    with pytest.raises(UsageError, match=message):
        work(ReplayBuffer(9, sampler=Bad))


def test_a_config_names_parts_by_string_or_class_and_a_subclass_inherits_options():
    given = {"replay.sampler": Recent, "replay.unit": dict(type=Shifted, shift=2), "policy.nstep": 3}
    member = dict(sampler=dict(type=f"{HERE}:Counting", bonus=4, alpha=0.25), storage=replay.ListStorage)
    cfg = load_config(config("dqn", given | {"replay.members": [member]}), ["replay.sampler.window=50"])
    assert cfg.replay.sampler == {"type": f"{HERE}:Recent", "window": 50}
    assert (cfg.replay.members[0].storage.type, cfg.replay.members[0].sampler.beta.end) == ("list", 1)
    first, second = ReplayBuffer.from_config(cfg).members
    assert (first.sampler, first.unit) == (Recent(50), Shifted(3, cfg.policy.gamma, 2))
    assert (second.sampler.describe()["bonus"], second.sampler.alpha) == (4, 0.25)


class Undecorated(replay.UniformSampler):
    window: int = 3


class Unfinished(replay.Sampler):
    pass


class Single(replay.Transition):
    pass


@dataclass
class Demanding(replay.UniformSampler):
    needed: int
    anything: object = field(default_factory=list)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"replay.sampler": Recent, "replay.sampler.widow": 5}, r"widow: .*Did you mean replay\.sampler\.window"),
        ({"replay.members": [dict(sampler=dict(type=Recent, widow=5))]}, r"mean replay\.members\.sampler\.window"),
        ({"replay.sampler": dict(type=Recent, window=0)}, r"replay\.sampler\.window: got 0"),
        ({"replay.sampler": dict(type=Counting, bonus="x")}, r"replay\.sampler\.bonus: got 'x'"),
        ({"replay.sampler": dict(type=Counting, alpha=-1)}, r"replay\.sampler\.alpha: got -1"),
        ({"replay.sampler": Demanding}, r"replay\.sampler\.needed: required"),
        ({"replay.sampler": dict(type=Demanding, needed=1, anything={1})}, r"anything: .*Use numbers"),
        ({"replay.sampler": dict(type=Undecorated, window=5)}, "missing @dataclass"),
        ({"replay.sampler": Unfinished}, "until it defines draw"),
        ({"replay.sampler": Recent(5)}, "with its options as keys"),
        ({"replay.sampler": f"{HERE}:Resent"}, "Did you mean 'Recent'"),
        ({"replay.sampler": "{type: mine:Recent}"}, "quote a class's name"),
        ({"replay.writer": Recent}, r"not a subclass of pipeline\.replay\.Writer"),
        ({"replay.episodes.idkey": "x"}, r"Did you mean replay\.episodes\.id_key"),
        ({"replay.unit": Single, "policy.nstep": 3}, r"policy\.nstep: it is 3"),
        ({"replay.writer": Picky, "replay.sampler": "consuming", "policy.nstep": 1}, "Picky would not fill"),
    ],
)
def test_a_mistake_with_a_part_of_ones_own_names_its_key(overrides, message):
    with pytest.raises(ConfigError, match=message):
        ReplayBuffer.from_config(config("dqn", overrides))


def test_a_policy_loads_without_the_module_of_its_runs_sampler():
    run_dir = trained("dqn", {"replay.sampler": Recent})
    stored = read_json(run_dir / "config.json")
    stored["replay"]["sampler"]["type"] = "gone:Recent"
    write_json(run_dir / "config.json", stored)
    assert load_policy(run_dir).policy.cfg.replay.sampler == {"type": "gone:Recent", "window": 1000}


@pytest.mark.long
@pytest.mark.parametrize(
    "parts",
    [
        dict(sampler=dict(type=Recent, window=5), unit=dict(type=Shifted, shift=1), storage=dict(type=Scaled, scale=2)),
        dict(sampler=Counting, writer=EveryNth, storage=Tagged, size=30),
    ],
)
def test_a_run_with_parts_of_ones_own_resumes_exactly(parts):
    assert_resumes_exactly(lambda: resumable("dqn", {"replay": parts, "policy.nstep": 1}))


SCRIPT = """
from dataclasses import dataclass
from beside import Rows
from pipeline import envs, load_config, replay, train

@dataclass
class Mine(replay.UniformSampler):
    extra: int = 1

class Envs(envs.SerialEnvManager):
    def __init__(self, env_fns, extra: int = 1, **options):
        super().__init__(env_fns, **options)

config = dict(
    env=dict(id="CartPole-v1", type=Envs), replay=dict(sampler=Mine, storage=Rows), eval=dict(every=0, episodes=1),
    policy=dict(type="dqn", random_collect_size=10, learn=dict(batch_size=4)),
    max_env_step=20, run_dir="run", fused=False,
)
if __name__ == "__main__":
    train(load_config(config))
"""


@pytest.mark.long
@pytest.mark.parametrize("start", [["code/main.py"], ["-m", "pipeline", "train", "code/main.py", "--seeds", "0"]])
def test_parts_that_a_script_or_a_config_file_defines_resume_in_a_new_process(start):
    Path("code").mkdir()
    Path("code/main.py").write_text(SCRIPT)
    Path("code/beside.py").write_text("from pipeline.replay import ArrayStorage\nclass Rows(ArrayStorage): pass")
    for arguments in (start, ["-m", "pipeline", "resume", "run", "max_env_step=40", "replay.sampler.extra=2"]):
        result = python(*arguments)
        assert result.returncode == 0, result.stderr
    assert [read_json(each)["env_step"] >= 40 for each in Path("run").rglob("summary.json")] == [True]
