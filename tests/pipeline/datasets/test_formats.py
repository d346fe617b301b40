"""Every file format gives the same rows, however it was saved, or an error that names the cause."""

import io
import zipfile
from pathlib import Path

import gymnasium as gym
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipeline import ConfigError
from pipeline.datasets import load_dataset

# An episode of 3 steps that is cut, and one of 2 that terminates.
OBS = np.array([[0.5, -1], [1.5, -2], [2.5, -3], [10.5, 4], [11.5, 5]])
COLUMNS = dict(
    observations=OBS,
    actions=np.array([0, 1, 0, 1, 1]),
    rewards=np.array([0.25, 1, 2, 3, 4]),
    terminals=np.arange(5) == 4,
    timeouts=np.arange(5) == 2,
)
CSV = """obs_0,obs_1,action,reward,terminated,truncated
0.5,-1,0,0.25,False,False
1.5,-2,1,1,False,False
2.5,-3,0,2,False,True
10.5,4,1,3,False,False
11.5,5,1,4,True,False
"""


def assert_usual_rows(source):
    """The cut episode's last step is left out, because where it led is unknown."""
    rows = load_dataset(source)
    assert (rows.obs.tolist(), rows.next_obs[:3].tolist()) == (OBS[[0, 1, 3, 4]].tolist(), OBS[[1, 2, 4]].tolist())
    assert (rows.action.tolist(), rows.reward.tolist()) == ([0, 1, 1, 1], [0.25, 1, 3, 4])
    assert (rows.truncated.tolist(), rows.terminated.tolist()) == ([0, 1, 0, 0], [0, 0, 0, 1])
    assert not rows.action.is_floating_point()


def saved(name, columns=COLUMNS):
    if name.endswith(".parquet"):
        pq.write_table(pa.table({key: np.asarray(column).tolist() for key, column in columns.items()}), name)
    elif name.endswith(".hdf5"):
        with h5py.File(name, "w") as file:
            file.update(columns)
    else:
        with open(name, "wb") as file:
            np.savez_compressed(file, **columns)
    return name


def csv(text, encoding="utf-8"):
    Path("log.csv").write_bytes(text.encode(encoding))
    return "log.csv"


@pytest.mark.parametrize("file", ["data.npz", "data.hdf5", "data.parquet"])
@pytest.mark.parametrize(
    "names",
    [
        list(COLUMNS),
        ["obs", "action", "reward", "terminated", "truncated"],
        ["States", "acts", "rews", "terminations", "truncations"],
        ["observation", "action", "reward", "done", "TimeLimit.truncated"],
    ],
)
def test_usual_names_are_understood_and_other_columns_are_named(file, names, caplog):
    columns = dict(zip(names, COLUMNS.values(), strict=True))
    assert_usual_rows(saved(file, columns | {"action_prob": np.ones(5)}))
    assert caplog.messages == [f"The dataset {file}: these columns are not used: 'action_prob'."]


@pytest.mark.parametrize(
    "ends",
    [
        dict(dones=[0, 0, 1, 0, 1]),
        dict(episode=["b", "b", "b", "a", "a"]),
        dict(episode_starts=[1, 0, 0, 1, 0]),
        dict(episode=[7] * 5, step=[0, 1, 2, 0, 1]),
        dict(episode=[7] * 5, step=[0, 1, 2, 8, 9]),
    ],
)
def test_other_columns_than_timeouts_can_mark_where_episodes_end(ends):
    assert_usual_rows({name: COLUMNS[name] for name in list(COLUMNS)[:4]} | ends)


def test_done_alone_is_terminal_with_a_warning(caplog):
    rows = load_dataset({name: COLUMNS[name] for name in list(COLUMNS)[:3]} | {"done": [0, 0, 1, 0, 1]})
    assert (rows.terminated.tolist(), "counts as terminal" in caplog.text) == ([0, 0, 1, 0, 1], True)


@pytest.mark.parametrize(
    ("order", "marks"),
    [
        ([0, 3, 1, 4, 2], dict(episode=[0, 0, 0, 1, 1])),
        ([0, 3, 1, 4, 2], dict(env_id=[0, 0, 0, 1, 1], episode=[0] * 5)),
        ([2, 4, 0, 3, 1], dict(episode=[0, 0, 0, 1, 1], step=[0, 1, 2, 0, 1])),
    ],
)
def test_interleaved_episodes_are_put_together(order, marks, caplog):
    assert_usual_rows({name: np.asarray(column)[order] for name, column in (COLUMNS | marks).items()})
    assert "sorted by episode" in caplog.text


def test_a_number_that_shares_a_name_with_an_episode_column_is_not_used(caplog):
    assert_usual_rows(saved("data.npz", COLUMNS | dict(episodes=2, env_id="CartPole-v1")))
    assert "not used" in caplog.text


def test_discounts_are_not_taken_for_flags():
    with pytest.raises(
        ConfigError, match=r"'terminals' must hold 0 or 1, but row 0 holds 0.99. If these are discounts"
    ):
        load_dataset(COLUMNS | dict(terminals=[0.99, 0.99, 0, 0.99, 0]))
    following = np.array([OBS[1], OBS[2], [3, 3], OBS[4], [3, 3]])
    with pytest.raises(ConfigError, match="go on after terminal rows"):
        load_dataset(COLUMNS | dict(terminals=[1.0, 1, 0, 1, 0], next_obs=following))


@pytest.mark.parametrize("has_next", [False, True])
def test_d4rls_file_loads_beside_its_infos_and_metadata(has_next, caplog):
    further = {"infos/qpos": OBS, "metadata/algorithm": "SAC", "rewards": COLUMNS["rewards"][:, None]}
    further |= {f"metadata/policy/fc{layer}/weight": np.ones((3, 3)) for layer in range(12)}
    if has_next:
        rows = load_dataset(saved("hopper.hdf5", COLUMNS | further | {"next_observations": OBS + np.array([1, -1])}))
        assert (rows.next_obs[2].tolist(), len(rows)) == ([3.5, -4], 5)
    else:
        assert_usual_rows(saved("hopper.hdf5", COLUMNS | further))
    assert "not used: 'infos/qpos', 'metadata/*'." in caplog.text


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (CSV, "utf-8"),
        (CSV.replace("\n", "\r\n").upper(), "utf-8-sig"),
        (CSV.replace(",", "\t"), "utf-16"),
        (CSV.replace(",", ";").replace(".", ",").replace("False", "FALSCH").replace("True", "WAHR"), "cp1252"),
        ("Läufe, März\n\n" + CSV.replace("\n10.5", "\n,,,,,\n\n10.5") + ",,,,,\n", "cp1252"),
        ("sep=;\n" + CSV.replace(",", ";").replace("\n", ";;\n"), "utf-8"),
        ("# " + CSV.replace(",", ", ").replace("-", "\N{MINUS SIGN}").replace("False", "0"), "utf-8"),
        (CSV.replace("obs_0,obs_1", "obs[1],obs[2]"), "utf-8"),
        (CSV.replace("obs_0,obs_1", "Obs x,Obs speed"), "utf-8"),
    ],
)
def test_a_csv_file_reads_alike_however_it_was_saved(text, encoding):
    assert_usual_rows(csv(text, encoding))


@pytest.mark.parametrize(
    "form", ["[{}, {}]", "[ {}\n  {}]", "({}, {})", "array([{}, {}], dtype=float32)", "[np.float32({}), {}]"]
)
def test_a_cell_may_hold_a_list_as_python_or_numpy_prints_it(form):
    rests = [line.split(",", 2)[2] for line in CSV.splitlines()]
    cells = ["obs", *(f'"{form.format(*row)}"' for row in OBS)]
    assert_usual_rows(csv("\n".join(map(",".join, zip(cells, rests, strict=True)))))


@pytest.mark.parametrize(
    ("cell", "reward"), [("(1.25)", -1.25), ("1,250.5", 1250.5), ("1.250,5", 1250.5), ("1 250", 1250), ("1,125", 1.125)]
)
def test_a_number_may_be_formatted_as_in_a_spreadsheet(cell, reward):
    assert load_dataset(csv(f"obs;action;reward;done\n1;0;{cell};1")).reward.tolist() == [reward]


def test_elements_go_by_their_numbers_and_names_not_by_their_places():
    rows = load_dataset(
        csv(
            "obs_10,"
            + "".join(f"obs_{n}," for n in range(10))
            + "action,reward,done\n"
            + "10,0,1,2,3,4,5,6,7,8,9,0,0,1"
        )
    )
    assert rows.obs.tolist() == [list(range(11))]
    rows = load_dataset(csv("obs_x,obs_y,next_obs_y,next_obs_x,action,reward,done\n1,2,4,3,0,0,1"))
    assert (rows.obs.tolist(), rows.next_obs.tolist()) == ([[1, 2]], [[3, 4]])


def test_a_table_can_hold_the_parts_of_dict_and_tuple_spaces():
    rows = load_dataset(csv('obs.pos_0,obs.pos_1,obs.grid,action,reward,done\n1,2,"[[1 0]\n [0 2]]",0,0,1'))
    assert (rows.obs.pos.tolist(), rows.obs.grid.tolist()) == ([[1, 2]], [[[1, 0], [0, 2]]])
    space = gym.spaces.Tuple([gym.spaces.Discrete(32), gym.spaces.Discrete(11)])
    assert load_dataset(csv("obs_0,obs_1,action,reward,done\n20,7,0,1,1"), space).obs["1"].tolist() == [7]
    pq.write_table(pa.table(dict(obs=[{"pos": [1.0, 2.0], "task": "go"}], action=[0], reward=[1], done=[True])), "a.pq")
    assert load_dataset("a.pq").obs.pos.tolist() == [[1, 2]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CSV[:-12], "row 6 of the column 'terminated' is empty. If the file was cut short"),
        (CSV.replace("\n2.5", "\n\n#N/A"), "row 5 of the column 'obs_0' holds '#N/A'"),
        (CSV.replace(",3,", ',"1,234",'), "row 5 of the column 'reward' holds '1,234'. Write all numbers"),
        (CSV.replace(",", ";").replace("0.25", "0,25"), "row 2 of the column 'obs_0' holds '0.5'"),
        (CSV.replace("0.25", "0,25"), "row 2 has more cells"),
        (CSV.replace("10.5", "10,5"), "row 5 has more cells"),
        (CSV.replace(",3,", ",nan,"), "'reward' is not finite in row 5"),
        (CSV.replace("obs_1", "obs_2"), "the column before 'obs_2', with the number 1, is missing"),
        (CSV.replace("obs_1", "obs_0"), "two columns named 'obs_0'"),
        (CSV.partition("\n")[2], "no header row"),
        (CSV.partition("\n")[0], "no rows"),
        ("", "empty"),
        ("episode,obs,action,reward,done\n1,1,0,1,0\n1,2,1,1,1\nTotal,3,1,2,1", "row 4 .* Remove a row of totals"),
        ("obs;action;reward;done\n1;0;2.500;1", "the point in 2.500 may be a decimal mark or stand between thousands"),
        ('obs,action,reward,done\n"[1 2 ... 9]",0,0,1', "shortened when it was printed"),
        ('obs,action,reward,done\n"[1 2]",0,0,0\n"[1]",0,0,1', "ragged: row 3"),
        ("obs,action,reward,done\n1,left,0,1", "'actions' holds text, such as 'left'"),
    ],
)
def test_a_faulty_csv_file_is_refused_with_the_row_and_the_cause(text, message):
    with pytest.raises(ConfigError, match=message):
        load_dataset(csv(text))


@pytest.mark.parametrize(("cells", "message"), [([[1], None], "no value in row 1"), ([[1], [1, 2]], "ragged in row 1")])
def test_a_faulty_parquet_cell_is_named(cells, message):
    pq.write_table(pa.table(dict(obs=cells, action=[0, 0], reward=[0, 0], done=[0, 1])), "data.parquet")
    with pytest.raises(ConfigError, match=message):
        load_dataset("data.parquet")


@pytest.mark.parametrize("file", ["data.npz", "data.hdf5", "data.parquet"])
def test_a_file_that_is_cut_short_is_refused(file):
    whole = Path(saved(file)).read_bytes()
    for length in (3, len(whole) // 2, len(whole) - 9):
        Path(file).write_bytes(whole[:length])
        with pytest.raises(ConfigError, match=f"{file} can't be used: it can't be read as .*damaged or cut short"):
            load_dataset(file)


def test_a_changed_byte_inside_an_archive_is_refused():
    np.savez("data.npz", **COLUMNS)
    Path("data.npz").write_bytes(Path("data.npz").read_bytes().replace(OBS[3].tobytes(), OBS[4].tobytes()))
    with pytest.raises(ConfigError, match="Bad CRC"):
        load_dataset("data.npz")


def test_a_small_file_that_claims_huge_arrays_is_refused():
    with h5py.File(saved("data.hdf5", {name: COLUMNS[name] for name in list(COLUMNS)[1:]}), "a") as file:
        file.create_dataset("observations", (10**12, 8), "f4", chunks=(64, 8), compression="gzip")
    with pytest.raises(ConfigError, match=r"at least 48,000.0 GB .* The largest is 'observations'"):  # 1.5 * 32e12.
        load_dataset("data.hdf5")
    np.lib.format.write_array_header_1_0(header := io.BytesIO(), dict(descr="<f4", fortran_order=False, shape=(2**58,)))
    with zipfile.ZipFile("data.npz", "w") as archive:
        archive.writestr("observations.npy", header.getvalue())
    with pytest.raises(ConfigError, match=r"can't be read as .npz"):
        load_dataset("data.npz")


def test_a_path_with_a_colon_is_not_a_function():
    for name in (r"C:\data.npz", "12:30.hdf5", "run:DATA.NPZ"):
        assert_usual_rows(saved(name))
    with pytest.raises(ConfigError, match="can't be read: No such file"):
        load_dataset(r"D:\logs\steps.csv")
    Path("notes:final").write_text("?")
    with pytest.raises(ConfigError, match=r"a file that ends in .npz"):
        load_dataset("notes:final")
