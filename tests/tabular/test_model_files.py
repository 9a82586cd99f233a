"""Model files that are easily misread."""

import gzip
import io
import json
import unicodedata
import zipfile
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import surefoot as sf
from command_line import run_in_process
from finite_models import build_garnet
from surefoot.cli.main import app

DATA = Path(__file__).parent / "data"
CLEAN_CSV = (DATA / "typo-in-from-state.csv").read_text().replace("wron", "worn")
HEADER = "state,action,next_state,probability,reward,wear\n"
#: In state 0, choice 0 ends at once, and choice 1 ends with probability 1/2 by two repeated transitions.
TRA = "2 3 5\n0 0 1 1 stop\n0 1 0 0.5 toss\n0 1 1 0.25 toss\n0 1 1 0.25 toss\n1 0 1 1\n"
LAB = '0="init" 1="done"\n0: 0\n1: 1\n'
TREW = "2 3 2\n0 0 1 1\n0 1 1 3\n"
SREW = "2 1\n0 10\n"
PEXP = (
    f"# Transitions (MDP)\n{TRA}\n# States\n(s)\n0:(0)\n1:(1)\n\n# Labels\n{LAB}\n"
    f'# Reward structure "fee"\n# State rewards\n{SREW}\n'
    f'# Reward structure "fee"\n# Transition rewards\n{TREW}'
)
DRN = (
    "@type: MDP\n@parameters\n\n@reward_models\nfee\n@nr_states\n2\n@nr_choices\n3\n@model\n"
    "state 0 [10] init\n action a [1]\n  1 : 1\n"
    "state 1 [0] done\n action a [0]\n  1 : 1\n action b [0]\n  0 : 1\n"
)


def write_and_read(directory, files, **options):
    """Write `files`, a mapping from names to text or bytes, and read the first."""
    for name, content in files.items():
        data = content.encode() if isinstance(content, str) else content
        (directory / name).write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
    return sf.FiniteCMDP.read(directory / next(iter(files)), **options or {"discount": 0.9})


def get_contents(model):
    return model.state_names, model.action_names, model.cost_names, model.signals.tolist()


@pytest.mark.parametrize(
    ("name", "clean_text"),
    [
        ("nbsp-in-from-state", CLEAN_CSV),
        ("nfd-in-from-state", CLEAN_CSV.replace("worn", "usé")),
        ("commented-out-row", HEADER + "a,x,a,1,5,2\na,z,a,1,1,1\n"),
        ("boolean-cost", HEADER + "a,x,a,1,5,1\na,y,a,1,1,0\n"),
        ("wrapped-header", HEADER.replace("wear", "wear (mm)") + "a,x,a,1,5,2\n"),
    ],
)
def test_csv_equals_the_clean_file(name, clean_text, tmp_path):
    model = sf.FiniteCMDP.read(DATA / f"{name}.csv", discount=0.9)
    assert get_contents(model) == get_contents(write_and_read(tmp_path, {"clean.csv": clean_text}))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("stray-quote-in-notes", "Line 2 is not valid CSV"),
        ("ditto-marks-in-notes", "Line 3 opens a quote that closes on line 4"),
        ("typo-in-from-state", "Line 7: nothing leads to the state 'wron'. Did you mean 'worn'"),
    ],
)
def test_csv_error_names_the_line(name, message):
    with pytest.raises(sf.BadInput, match=message):
        sf.FiniteCMDP.read(DATA / f"{name}.csv", discount=0.9)


def test_csv_distinct_states_stay_apart(tmp_path):
    assert sf.FiniteCMDP.read(DATA / "bit-strings.csv", discount=0.9).state_names == ("0", "00")
    assert sf.FiniteCMDP.read(DATA / "typo-in-from-state.csv", discount=0.9, start="wron").states == 4
    text = HEADER + "#0,x,#1,1,5,2\n#1,x,#1,1,1,1\n##1,y,#1,1,9,9\n"
    assert write_and_read(tmp_path, {"hash.csv": text}).state_names == ("#0", "#1")


@pytest.mark.parametrize(
    "files",
    [
        *({"model.csv": CLEAN_CSV.encode(encoding)} for encoding in ("utf-16-le", "utf-16-be")),
        {"model.csv.gz": CLEAN_CSV},
        {"model.csv": CLEAN_CSV + "worn,sell,worn,1,-inf,0\n"},
        {"model.csv": CLEAN_CSV.replace("\n", ',"notes, on\ntwo lines" \n')},
    ],
    ids=["utf-16-le", "utf-16-be", "gzip", "unavailable", "multiline"],
)
def test_csv_forms(files, tmp_path):
    expected = sf.solve(write_and_read(tmp_path, {"clean.csv": CLEAN_CSV})).value
    assert sf.solve(write_and_read(tmp_path, files)).value == expected


def test_arguments_match_names_in_any_spacing_and_unicode_form(tmp_path):
    text = CLEAN_CSV.replace("worn", "usé").replace("wear", "coût total")
    start, cost = (unicodedata.normalize("NFD", name) for name in (" usé", "coût\xa0total"))
    model = write_and_read(tmp_path, {"model.csv": text}, discount=0.9, start=start)
    assert model.start.argmax() == 1 and sf.solve(model, {cost: 1}).costs[cost] == pytest.approx(1)


@pytest.mark.parametrize(
    "names",
    [
        ("0", "00", "1.0"),
        ("1", "1.0", "-0"),
        ("a", "A", "#a"),
        ("", "'", "''a'"),
        ("reward", "Next State", "TRUE"),
        ("wron", "worn", 'a,"b";c'),
    ],
    ids=str,
)
def test_to_csv_reads_back(names, tmp_path):
    transitions = np.broadcast_to([0, 0.5, 0.5], (3, 3, 3))  # nothing leads to the first state
    rewards, costs = np.arange(9).reshape(3, 3), dict.fromkeys(names, np.ones((3, 3)))
    model = sf.FiniteCMDP(
        transitions, rewards, costs, 0.9, available=np.eye(3), state_names=names, action_names=names
    )
    model.to_csv(tmp_path / "model.csv")
    assert get_contents(sf.FiniteCMDP.read(tmp_path / "model.csv", discount=0.9)) == get_contents(model)


@pytest.mark.parametrize(
    "files",
    [
        {"m.tra": TRA, "m.lab": LAB, "m.trew": TREW, "m.srew": SREW},
        {"m.tra.gz": TRA, "m.lab.gz": LAB, "m1.trew.gz": TREW, "m1.srew": SREW},
        {"m.tra": TRA, "m.lab": LAB, "m.trew": "2 3 3\n0 0 1 1\n0 1 1 3\n0 1 1 3\n", "m.srew": SREW},
        {
            "m.tra": "2 3 5\n0 1:1 a\n0 0.5:0 0.25:1 0.25:1 b\n1 1:1\n",
            "m.lab": LAB,
            "m.trew": TREW,
            "m.srew": SREW,
        },
        {
            "m.tra": TRA.replace("2 3 5", "2 2 4").removesuffix("1 0 1 1\n"),
            "m.lab": LAB,
            "m.trew": TREW,
            "m.srew": SREW,
        },
        {
            "m.tra": TRA,
            "m.lab": LAB,
            "m.trew": TREW,
            "m.srew": SREW,
            "m_slow1.srew": SREW,
            "m.b.tra": "",
            "m.b1.srew": "",
        },
        {"m.pexp": PEXP},
        {"m.pexp.gz": PEXP},
    ],
    ids=["plain", "gzip", "repeated_reward", "row_form", "deadlock", "other_models", "pexp", "pexp_gzip"],
)
def test_prism_files(files, tmp_path):
    model = write_and_read(tmp_path, files, goal="done")
    assert not model.cost_names and model.rewards[0].tolist() == [11, 11.5]
    assert sf.solve(model).value == pytest.approx(23)


def test_prism_start_is_state_0_without_labels(tmp_path):
    assert write_and_read(tmp_path, {"m.tra": TRA, "m.srew": SREW}).start.tolist() == [1, 0]


@pytest.mark.parametrize("name", ["robot.prism.tra", "robot.prism.exact.tra", "robot.prism.drn"])
def test_prism_exports_in_one_directory(cases, name):
    path = cases / "models" / "prism_export_robot" / name
    model = sf.FiniteCMDP.read(path, reward="time", goal="goal2", minimise=True)
    assert set(model.cost_names) == {"energy", "move"} and sf.solve(model).value == pytest.approx(19 / 15)


def build_oversized_npz():
    header, archive = io.BytesIO(), io.BytesIO()
    np.lib.format.write_array_header_1_0(
        header, {"descr": "<f8", "fortran_order": False, "shape": (2 * 10**12,)}
    )
    with zipfile.ZipFile(archive, "w") as file:
        file.writestr("transitions.npy", header.getvalue())
    return archive.getvalue()


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (
            {"m.tra": TRA, "m.trew": TREW.removesuffix("0 1 1 3\n")},
            "m.trew: .*2 entries, but .* 1 entries follow",
        ),
        (
            {"m.tra": TRA, "m.trew": TREW.replace("0 0 1", "0 0 0")},
            "Line 2: the model has no such transition",
        ),
        ({"m.pexp": PEXP.removesuffix("0 1 1 3\n")}, "1 entries follow"),
        ({"m.drn": DRN.removesuffix(" action b [0]\n  0 : 1\n")}, "declares 3 choices and defines 2"),
        ({"m.drn": DRN.removesuffix("  0 : 1\n")}, "state 1 has no action, or one with no transition"),
        ({"m.drn": DRN.replace("MDP", "CTMC")}, "CTMC is not supported"),
        ({"m.drn": DRN.replace("MDP", "POMDP")}, "POMDP is not supported"),
        ({"m.drn": DRN.replace("0 : 1", "0 : [0.4, 1]")}, "interval"),
        ({"m.pexp": PEXP.replace("MDP", "IMDP")}, "interval MDP is not supported"),
        ({"m.tra": "2 2\n0 1 200\n1 0 0.5\n"}, "CTMC"),
        ({"m.tra": "ctmc\n0 1 1\n1 0 1\n"}, "CTMC is not supported"),
        ({"m.tra": "1 1 1 1\n0 0 0 1 0\n"}, "POMDP is not supported"),
        ({"m.tra": "1 1\n0 0 [0.5,1]\n"}, "interval"),
        ({"m.tra": "dtmc\n0 1 1\n\n# note\n1 0.5 1\n2 2 1\n"}, "Line 5: cannot read '1 0.5 1'"),
        ({"m.tra": "dtmc\n0 1 1/0\n1 0 1\n"}, "Line 2: cannot read '0 1 1/0'"),
        ({"m.tra": "dtmc\n0 1 1 send\n1 0\n"}, "Line 3: cannot read '1 0'"),
        ({"m.tra": "dtmc\n0 1 1\n1 0 0 1\n"}, "Line 3: cannot read '1 0 0 1'"),
        ({"m.tra": "dtmc\n0 1 1\n1 -1 1\n"}, "Line 3: cannot read '1 -1 1'"),
        ({"m.umb": ""}, "UMB files are not supported"),
        ({"m.tra": "dtmc\n0 100000000 1\n"}, "too few for its 100,000,001 states"),
        ({"m.tra": "100000000 1\n0 0 1\n"}, "too few"),
        ({"m.npz": build_oversized_npz()}, "declares 16,000,000,000,000 bytes"),
    ],
)
def test_refused_files(files, message, tmp_path):
    with pytest.raises(sf.BadInput, match=message):
        write_and_read(tmp_path, files)


def test_truncated_gzip(tmp_path):
    (tmp_path / "m.csv.gz").write_bytes(gzip.compress(CLEAN_CSV.encode())[:-12])
    with pytest.raises(sf.BadInput, match="Cannot decompress"):
        sf.FiniteCMDP.read(tmp_path / "m.csv.gz", discount=0.9)


@pytest.mark.parametrize("states", [4, 6], ids=["as_many_states_as_actions", "more_states"])
def test_mdptoolbox_layout(states):
    matrix, rewards, costs = build_garnet(states)
    expected, per_action = (
        sf.FiniteCMDP(matrix, rewards, costs, 0.9),
        [matrix[action::4] for action in range(4)],
    )
    dense, costs["a"] = (
        np.array([x.toarray() for x in per_action]),
        np.repeat(costs["a"].T[..., None], states, axis=2),
    )
    for transitions in (dense, per_action):
        model = sf.FiniteCMDP.from_mdptoolbox(transitions, rewards, costs, 0.9)
        np.testing.assert_allclose(model.transitions.toarray(), expected.transitions.toarray())
        np.testing.assert_allclose(model.signals, expected.signals)
    assert (
        sf.FiniteCMDP.from_mdptoolbox(dense, np.arange(states), discount=0.9).rewards[3].tolist() == [3] * 4
    )
    with pytest.raises(sf.BadInput, match="from_mdptoolbox"):
        sf.FiniteCMDP(per_action if states == 4 else dense, rewards, discount=0.9)


def test_cpi_command_takes_the_model_options(tmp_path, capfd):
    """Minimising the rewards of `TRA` until "done" takes choice 0, for 11."""
    write_and_read(tmp_path, {"m.pexp": PEXP})
    options = [
        str(tmp_path / "m.pexp"),
        "--discount",
        "0.9",
        "--reward",
        "fee",
        "--goal",
        "done",
        "--minimise",
    ]
    for command in ("solve", "cpi"):
        result = run_in_process(capfd, command, *options, "--start", "0", "--json", "--quiet")
        assert json.loads(result.stdout)["value"] == pytest.approx(11)


def test_solve_command_outputs_a_mixture(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("m.csv").write_text(HEADER + "a,stay,a,1,1,0\na,go,b,1,0,1\nb,stay,b,1,0,1\n")
    arguments = ["solve", "m.csv", "--average", "--start", "a", "--limit", "wear>=0.25"]
    text = CliRunner().invoke(app, [*arguments, "--report", "page.html"]).output
    assert "wear 0.25 (limit >=0.25" in text and "With probability 0.75:\n  state a: stay" in text
    assert "with probability 0.25" in Path("page.html").read_text()
    result = json.loads(CliRunner().invoke(app, [*arguments, "--json", "--out", "policy.csv"]).output)
    assert result["policy"] == {"weights": [0.75, 0.25], "policies": [[[1, 0], [1, 0]], [[0, 1], [1, 0]]]}
    assert (
        Path("policy.csv")
        .read_text()
        .startswith("component,weight,state,action,probability\n0,0.75,a,stay,1")
    )
