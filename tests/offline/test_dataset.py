"""`Dataset`: arrays, files as spreadsheets save them, and errors that name the row and the column."""

import gzip
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
from gymnasium import spaces

import surefoot as sf
from surefoot.offline.formats import csv_log, csv_numbers

CSV = """\
batch,note,temperature,level,valve,profit,wear,p
A,start,1250.5,0.25,0.5,1.5,0,0.75
B,,1300.25,0.5,-0.25,-2.5,1,1.25
A,ok,1260.75,0.125,0.75,3.25,0,0.5
"""
COLUMNS = {
    "observations": ["temperature", "level"], "actions": ["valve"], "reward": "profit", "costs": ["wear"],
    "episode": "batch", "probability": "p",
}  # fmt: skip
EUROPEAN = CSV.replace(",", ";").replace(".", ",")
EQUIVALENT_FILES = {
    "plain": CSV.encode(),
    "decimal comma": EUROPEAN.encode(),
    "digit groups": EUROPEAN.replace("1250", "1.250").replace("1300", "1 300").encode(),
    "UTF-16 with tabs": CSV.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "byte-order mark": CSV.encode("utf-8-sig"),
    "Windows-1252": CSV.replace("start", "démarrage à 20 °C").encode("cp1252"),
    "title and blank rows": ("Line 3 export\n\n" + CSV.replace("\nB", "\n,,,,,,,\n\n# restart\nB")).encode(),
    "repeated header": CSV.replace("\nB", f"\n{CSV.splitlines()[0]}\nB").encode(),
    "one trailing delimiter": CSV.replace("0,0.75", "0,0.75,").encode(),
    "trailing delimiters": CSV.replace("5\n", "5,,\n").encode(),
    "trailing delimiter in the header": CSV.replace(",p\n", ",p,\n").encode(),
    "spacing and case": CSV.replace(",", ", ").replace("profit", "Profit").encode(),
    "line break in a note": CSV.replace("start", '"first\nsecond"').encode(),
    "accounting and percent": CSV.replace("-2.5", "($2.50)").replace("0,0.75", "0,75%").encode(),
    "booleans": CSV.replace(",1,1.25", ",TRUE,1.25").encode(),
}


def read_content(tmp_path, content, name="log.csv", **overrides):
    (path := tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return sf.Dataset.read(path, **COLUMNS | overrides)


def assert_matches_sample(data):
    assert data.episode_ids.tolist() == ["A", "B"]
    assert data.offsets.tolist() == [0, 2, 3]
    assert data.observations.tolist() == [[1250.5, 0.25], [1260.75, 0.125], [1300.25, 0.5]]
    assert data.actions.tolist() == [[0.5], [0.75], [-0.25]]
    assert data.rewards.tolist() == [1.5, 3.25, -2.5]
    assert data.costs["wear"].tolist() == [0, 0, 1]
    assert data.probabilities.tolist() == [0.75, 0.5, 1.25]


@pytest.mark.parametrize("name", EQUIVALENT_FILES)
def test_equivalent_files(tmp_path, name):
    assert_matches_sample(read_content(tmp_path, EQUIVALENT_FILES[name]))


def test_compressed_file(tmp_path):
    assert_matches_sample(read_content(tmp_path, gzip.compress(CSV.encode()), "log.csv.gz"))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("3.25", "", "Row 4, column 'profit' is empty"),
        ("0.125", "n/a", "Row 4, column 'level': 'n/a' is not a number"),
        ("0.125", '"0,12"', "column 'level': '0,12' is not a number"),
        (",1.25", ",0", "Row 3, column 'p' is 0"),
        ("\nA,ok", "\n\n# note\n,ok", "Row 6, column 'batch' is empty"),
        ("A,ok", "a,ok", "Row 4, column 'batch': 'a' looks like another spelling of 'A'"),
        ("A,ok", "A.,ok", "Row 4, column 'batch': 'A.' looks like another spelling"),
        ("\nB", "\n#B", "Row 3 starts with '#'"),
        ("start", '"start', "Row 2.*quotation mark"),
        ("A,ok", "Total,", "Row 4, column 'batch': 'Total' marks a summary row"),
        ("B,,", "B,,extra,", "Row 3 has 9 cells"),
        ("5\n", "5,1\n", "Row 2 has 9 cells"),
        ("A,ok", "None,ok", "Row 4, column 'batch' has no episode id"),
        ("profit", "profits", "no column 'profit'.*Did you mean 'profits'"),
        ("note", "wear", "Columns 2 and 7 are both named 'wear'"),
    ],
)
def test_error_names_row_and_column(tmp_path, old, new, message):
    with pytest.raises(sf.BadInput, match=message):
        read_content(tmp_path, CSV.replace(old, new))


def test_ambiguous_separator_needs_option(tmp_path):
    content = "batch;temperature;level;valve;profit;wear;p\n1;1.250;2;3;4;5;1\n"
    with pytest.raises(sf.BadInput, match=r"Row 2, column 'temperature'.*could be 1\.25 or 1250"):
        read_content(tmp_path, content)
    assert read_content(tmp_path, content, decimal=",").observations[0, 0] == 1250


def test_row_order_and_numbers_across_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(csv_log, "BLOCK_BYTES", 256)
    rows = [f"{i // 7},,{i}.5,1,0.5,{i},0,1" + "," * (i % 5 == 0) + "\n" * (i % 11 == 0) for i in range(200)]
    content = "\n".join([CSV.splitlines()[0], *rows])
    assert read_content(tmp_path, content).rewards.tolist() == list(range(200))
    line = next(i for i, text in enumerate(content.splitlines(), 1) if ",198.5," in text)
    with pytest.raises(sf.BadInput, match=f"Row {line}, column 'temperature'"):
        read_content(tmp_path, content.replace(",198.5,", ",x,"))
    with pytest.raises(sf.BadInput, match=f"Row {line}, column 'p' is 0"):
        read_content(tmp_path, content.replace(",198,0,1", ",198,0,0"))


def test_trailing_delimiters_do_not_defer_rows(tmp_path, monkeypatch):
    """A deferred row is held as a Python string, so a large file of them would exhaust the memory."""
    monkeypatch.delattr(csv_log, "_parse_irregular_row")
    assert_matches_sample(read_content(tmp_path, EQUIVALENT_FILES["trailing delimiters"]))


@pytest.mark.parametrize("id_format", ["{}", "{:03}", "batch {}"])
@pytest.mark.parametrize("step", [None, "level"])
def test_interleaved_episodes_across_blocks(tmp_path, monkeypatch, id_format, step):
    monkeypatch.setattr(csv_log, "BLOCK_BYTES", 256)
    rng = np.random.default_rng(0)
    ids, steps = rng.integers(30, size=200).tolist(), rng.permutation(200).tolist()
    rows = [f"{id_format.format(ids[i])},,0.5,{steps[i]},0.5,{i},0,1" for i in range(200)]
    data = read_content(tmp_path, "\n".join([CSV.splitlines()[0], *rows]), step=step)
    expected_rows = sorted(range(200), key=lambda i: (ids.index(ids[i]), steps[i] if step else i))
    assert data.rewards.tolist() == expected_rows
    expected_ids = [f"batch {ids[i]}" if "batch" in id_format else ids[i] for i in expected_rows]
    assert np.repeat(data.episode_ids, np.diff(data.offsets)).tolist() == expected_ids
    assert data.format_location(199, "rewards") == f"Row {expected_rows[199] + 2}, column 'profit'"


def test_step_column_and_labels(tmp_path):
    content = "run,time,mode,pump,gain\n1,2026-01-02 00:00,low,on,2\n1,2026-01-01 23:00,high,off,1\n"
    columns = {"observations": "mode", "actions": "pump", "reward": "gain", "episode": "run", "step": "time"}
    columns |= {"costs": [], "probability": None}
    data = read_content(tmp_path, content, **columns, labels={"mode": ["low", "high"]})
    assert (data.rewards.tolist(), data.observations.tolist()) == ([1, 2], [[1], [0]])
    assert data.labels == {"mode": ["low", "high"], "pump": ["off", "on"]}
    with pytest.raises(sf.BadInput, match="Row 3, column 'time': episode 1 has this step twice"):
        read_content(tmp_path, content.replace("01 23", "02 00"), **columns)


@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
def test_save_and_read(tmp_path, suffix):
    path = read_content(tmp_path, CSV).save(tmp_path / f"copy{suffix}")
    assert_matches_sample(sf.Dataset.read(path))


def test_parquet_keeps_spaces(tmp_path):
    observation_space = spaces.Dict(level=spaces.Box(-np.inf, np.inf, (2,)), mode=spaces.Discrete(5, start=1))
    observations = {"mode": np.array([1, 3]), "level": np.array([[0.5, 1], [2, 3]])}
    data = sf.Dataset(observations, [0, 1], [1, 2], [7, 7], None, None, observation_space, spaces.Discrete(4))
    copy = sf.Dataset.read(data.save(tmp_path / "log.parquet"))
    assert (copy.observation_space, copy.action_space) == (observation_space, spaces.Discrete(4))
    assert copy.observations.tolist() == [[0.5, 1, 1], [2, 3, 3]]


def test_parquet_lists_and_nulls(tmp_path):
    columns = {"observation": [[1.0, 2.0], [3.0, 4.0]], "action": [True, False], "episode": ["x", "y"]}
    pyarrow.parquet.write_table(pa.table(columns | {"reward": [1, 2], "bonus": [1, None]}), tmp_path / "log")
    data = sf.Dataset.read(tmp_path / "log")
    assert (data.observations.tolist(), data.action_space) == (columns["observation"], spaces.Discrete(2))
    with pytest.raises(sf.BadInput, match="Row 1, column 'bonus' is empty"):
        sf.Dataset.read(tmp_path / "log", reward="bonus")


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_minari_dataset(tmp_path, monkeypatch):
    minari = pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    buffers = [
        minari.data_collector.EpisodeBuffer(
            observations=np.arange(length + 1), actions=np.ones(length, int), rewards=[1.0] * length,
            terminations=[False] * (length - 1) + [True], truncations=[False] * length,
            infos={"wear": np.arange(length + 1.0)[:, None]},
        )
        for length in (2, 3)
    ]  # fmt: skip
    dataset = minari.create_dataset_from_buffers(
        "line-v0", buffers, observation_space=spaces.Discrete(9), action_space=spaces.Discrete(2),
        data_format="arrow",
    )  # fmt: skip
    for source in (dataset, "line-v0", tmp_path / "line-v0"):
        data = sf.Dataset.read(source, costs="wear")
        assert data.observations.ravel().tolist() == [0, 1, 0, 1, 2]
        assert data.costs["wear"].tolist() == [1, 2, 1, 2, 3]
        assert data.observation_space == spaces.Discrete(9)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"observations": [[0.0, 1], [2, np.nan]]}, "Row 1, column 1 of observations is nan"),
        ({"rewards": [1, "high"]}, "Row 1 of rewards is 'high'"),
        ({"actions": [0]}, "actions has 1 rows"),
        ({"episodes": [1, None]}, "Row 1 of episodes has no episode id"),
        ({"probabilities": [0.5, 50]}, "Row 1 of probabilities is 50"),
        ({"actions": [0, 2], "action_space": spaces.Discrete(2)}, "Row 1, column 0 of actions is 2"),
    ],
)
def test_invalid_arrays(overrides, message):
    arguments = {"observations": [0, 1], "actions": [0, 1], "rewards": [1, 2], "episodes": [0, 0]}
    with pytest.raises(sf.BadInput, match=message):
        sf.Dataset(**arguments | overrides)


def test_saturation_sets_inferred_bound():
    actions = np.maximum(np.random.default_rng(0).normal(size=500), 0)
    space = sf.Dataset(actions, actions, actions, np.arange(500)).action_space
    assert space.low[0] == 0
    assert space.high[0] > 1.9 * actions.max()


def test_wide_log_takes_work_proportional_to_its_columns(tmp_path, monkeypatch):
    """Counts the blocks, each of which costs some calls per column, and the cells that Python parses."""
    monkeypatch.setattr(csv_log, "BLOCK_BYTES", 2**14)
    monkeypatch.setattr(csv_numbers, "_MAX_INFERENCE_CELLS", 1000)
    observations, zeros = np.random.default_rng(0).normal(size=(100, 320)), np.zeros(100)
    path = sf.Dataset(observations, zeros, zeros, np.arange(100)).save(tmp_path / "wide.csv")
    with (
        mock.patch.object(csv_log, "_select_data_rows", wraps=csv_log._select_data_rows) as select_rows,
        mock.patch.object(csv_numbers, "parse_number", wraps=csv_numbers.parse_number) as parse_number,
    ):
        assert (sf.Dataset.read(path).observations == observations).all()
    assert select_rows.call_count <= 4  # blocks of `BLOCK_BYTES` would be 39
    assert parse_number.call_count <= 3000  # of 32,000 cells
