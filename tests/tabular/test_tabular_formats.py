"""Reading and writing finite models, and `surefoot solve`."""

import functools
import json
from pathlib import Path

import numpy as np
import pytest

import surefoot as sf
from command_line import parse_imported_packages, run_in_process, run_subprocess
from finite_models import build_garnet

REFERENCE_CSV = """state,action,next_state,probability,reward,wear
new,run,new,0.75,1200.5,1
new,run,usé,0.25,1200.5,1
new,rest,new,1,0,0
usé,run,usé,1,300,2
usé,repair,new,1,-1500,0
"""


def write_and_read(text, tmp_path, encoding="utf-8", name="model.csv", **options):
    (tmp_path / name).write_bytes(text.encode(encoding))
    return sf.FiniteCMDP.read(tmp_path / name, **{"discount": 0.9} | options)


def get_contents(model):
    arrays = (model.transitions.toarray(), model.signals, model.available)
    return model.state_names, model.action_names, model.cost_names, *(array.tolist() for array in arrays)


def test_csv_reference_file(tmp_path):
    model = write_and_read(REFERENCE_CSV, tmp_path, start="usé")
    assert model.rewards.tolist() == [[1200.5, 0, 0], [300, 0, -1500]] and model.start.tolist() == [0, 1]
    assert model.available.tolist() == [[True, True, False], [True, False, True]]


DECIMAL_COMMA_CSV = REFERENCE_CSV.replace(",", ";").replace(".", ",")


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (REFERENCE_CSV, "utf-8-sig"),
        (REFERENCE_CSV, "cp1252"),
        (REFERENCE_CSV.replace(",", "\t").replace("\n", "\r\n"), "utf-16"),
        *(
            (text, "utf-8")
            for text in (
                DECIMAL_COMMA_CSV,
                DECIMAL_COMMA_CSV.replace("1200,5", "1.200,5").replace("-1500", "−1.500"),
                REFERENCE_CSV.replace(",", "|"),
                REFERENCE_CSV.replace("new,run,usé", "NEW,Run,usé"),
                REFERENCE_CSV.replace("repair,new", "repair,New"),
                REFERENCE_CSV.replace("\n", ",checked in week 3\n"),
                REFERENCE_CSV.replace(",", " , "),
                REFERENCE_CSV.replace("0.75", '"0,75"')
                .replace("0.25", '"0,25"')
                .replace("1200.5", '"1200,5"'),
                REFERENCE_CSV.replace("0.75", "75%").replace("0.25", "1/4").replace("1200.5", '"1,200.50"'),
                REFERENCE_CSV.replace("state,action,next_state", "STATE,Action,Next State"),
                "Pump model, March\n\n" + REFERENCE_CSV.replace("\n", "\n,,,,,\n\n"),
                REFERENCE_CSV.replace("\n", ",,\r"),
            )
        ),
    ],
)
def test_csv_dialects_and_encodings(text, encoding, tmp_path):
    assert get_contents(write_and_read(text, tmp_path, encoding)) == get_contents(
        write_and_read(REFERENCE_CSV, tmp_path)
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (REFERENCE_CSV.replace("0.25", "0.05"), "Line 2: .*state new, action run sum to 0.8"),
        (REFERENCE_CSV.replace("0.25", "-0.25"), "Line 3: .*negative"),
        (REFERENCE_CSV.replace("300", "nan"), "Line 5, column 'reward'"),
        (REFERENCE_CSV.replace("300", ""), "Line 5, column 'reward'"),
        (REFERENCE_CSV.replace("repair,new", "repair,nwe"), "Line 6 leads to state nwe, which has no action"),
        (REFERENCE_CSV.replace("300", "300,5"), "Line 5 has 7 cells"),
        (REFERENCE_CSV.replace("reward", "gain"), "Missing: reward"),
        (
            "state;action;next_state;probability;reward\n0;0;0;1;1,250\n",
            "ambiguous; it could be 1250 or 1.25",
        ),
        ("", "No header"),
    ],
)
def test_csv_errors_name_the_line(text, message, tmp_path):
    with pytest.raises(sf.BadInput, match=f"model.csv: .*{message}"):
        write_and_read(text, tmp_path)


def test_csv_case_sensitive_names(tmp_path):
    assert (
        write_and_read(
            "state,action,next_state,probability,reward\na,go,A,1,5\nA,go,a,1,0\n", tmp_path
        ).states
        == 2
    )
    with pytest.raises(sf.BadInput, match="only in letter case"):
        write_and_read("state,action,next_state,probability,reward\na,go,A,1,5\nA,back,a,1,0\n", tmp_path)


def test_csv_one_based_states(tmp_path):
    model = write_and_read(
        "state,action,next_state,probability,reward\n1,1,2,1,5\n2,1,2,1,0\n", tmp_path, start=1
    )
    assert sf.solve(model).value == 5


def test_csv_round_trip_escapes_formulas(tmp_path):
    transitions, rewards, costs = build_garnet(3)
    names = {"state_names": ["=1+1", 'a,"b"', "'x"], "action_names": ["-1", "+", "@", "go"]}
    model = sf.FiniteCMDP(transitions, transitions * 7, {"=cost": costs["a"] - rewards}, 0.9, **names)
    model.to_csv(tmp_path / "out.csv")
    restored = sf.FiniteCMDP.read(tmp_path / "out.csv", discount=0.9)
    assert (
        get_contents(restored)[:3] == get_contents(model)[:3]
        and ",=" not in (tmp_path / "out.csv").read_text()
    )
    np.testing.assert_allclose(restored.get_transition_signals(), model.get_transition_signals())


def test_csv_utf8_is_not_decoded_as_cp1252():
    model = sf.FiniteCMDP.read(Path(__file__).parent / "data" / "utf8-co2.csv", discount=0.9)
    assert model.cost_names == ("CO₂",)
    assert model.costs["CO₂"][0].tolist() == [1.125, 0]


def test_read_arguments_override_the_stored_criterion(tmp_path):
    path = tmp_path / "model.npz"
    np.savez(path, transitions=np.ones((1, 1, 1)), rewards=[[1]], discount=0.5, minimise=True)
    assert sf.solve(sf.FiniteCMDP.read(path)).value == pytest.approx(2)
    model = sf.FiniteCMDP.read(path, horizon=3)
    assert model.minimise and sf.solve(model).value == pytest.approx(3)


def test_npz(tmp_path):
    transitions, rewards, costs = build_garnet(6)
    expected = sf.solve(sf.FiniteCMDP(transitions, rewards, costs, 0.8))
    csr_arrays = {f"transitions_{part}": getattr(transitions, part) for part in ("data", "indices", "indptr")}
    for arrays in (csr_arrays, {"transitions": transitions.toarray().reshape(6, 4, 6)}):
        np.savez(tmp_path / "model.npz", **arrays, rewards=rewards, cost_a=costs["a"], discount=0.8)
        assert sf.solve(sf.FiniteCMDP.read(tmp_path / "model.npz")).costs["a"] == pytest.approx(
            expected.costs["a"]
        )
    np.savez(tmp_path / "model.npz", transitions=np.array([{}]), rewards=rewards)
    with pytest.raises(sf.BadInput, match="allow_pickle"):
        sf.FiniteCMDP.read(tmp_path / "model.npz")


def test_prism_and_drn_files(tmp_path):
    """In state 0, one action is a free self-loop; the other costs 3 and succeeds with probability 1/2."""
    (tmp_path / "coin.lab").write_text('0="init" 1="done"\n0: 0\n1: 1\n')
    (tmp_path / "coin.trew").write_text("2 3 2\n0 1 0 3\n0 1 1 3\n")
    drn = "@type: MDP\n@reward_models\nfee\n@nr_states\n2\n@model\nstate 0 [0] init\naction a [0]\n0 : 1\n"
    drn += "action b [3]\n0 : 1/2\n1 : 0.5\nstate 1 [0] done\naction a [0]\n1 : 1\n"
    for name, text in (("coin.tra", "2 3 4\n0 0 0 1\n0 1 0 0.5\n0 1 1 0.5\n1 0 1 1\n"), ("coin.drn", drn)):
        assert sf.solve(
            write_and_read(text, tmp_path, name=name, discount=None, goal="done", minimise=True)
        ).value == pytest.approx(6)
        with pytest.raises(sf.BadInput, match="declares"):
            write_and_read(text[: text.rindex("state 1" if "drn" in name else "1 0 1")], tmp_path, name=name)


@pytest.mark.parametrize(
    ("file", "options", "value"),
    [
        ("craam/riverswim_mdp.csv", {"discount": 0.99, "start": 0}, 56687.6489175),
        ("craam/machine_replacement_mdp.csv", {"discount": 0.9, "start": 0}, -5.3382967),
        ("prism_robot/robot.tra", {"reward": "time", "goal": "goal2", "minimise": True}, 19 / 15),
        ("storm_two_dice/two_dice.drn", {"goal": "done", "minimise": True}, 22 / 3),
        ("storm_two_dice/two_dice.drn", {"reward": "reach", "goal": "seven"}, 1 / 6),
        ("storm_two_dice/two_dice.tra", {"reward": "flip.state", "goal": "done"}, 22 / 3),
        ("storm_two_dice/two_dice.tra", {"reward": "flip.trans", "goal": "done"}, 22 / 3),
    ],
)
@pytest.mark.parametrize("line_end", [b"\n", b"\r\n", b"\r"])
def test_public_models(cases, file, options, value, line_end, tmp_path):
    original = cases / "models" / file
    for part in original.parent.iterdir():
        (tmp_path / part.name).write_bytes(line_end.join(part.read_bytes().splitlines()))
    model = sf.FiniteCMDP.read(tmp_path / original.name, **options)
    assert sf.solve(model).value == pytest.approx(value, abs=1e-7)


def test_solve_command(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    arguments = "solve", "model.csv", "--discount", "0.9"
    run_solve = functools.partial(run_in_process, capfd, *arguments)
    expected = sf.solve(write_and_read(REFERENCE_CSV, tmp_path, start="new"), {"wear": 4})
    options = "--start", "new", "--limit", "wear=4", "--out", "policy.csv", "--json"
    result = run_subprocess(*arguments, *options, PYTHONPROFILEIMPORTTIME="1")
    assert json.loads(result.stdout)["policy"] == expected.policy.tolist()
    assert parse_imported_packages(result.stderr) & {"jax", "typer"} == {"typer"}
    assert (tmp_path / "policy.csv").read_text("utf-8").startswith("state,action,probability\nnew,run,0.")
    assert "limit 4, multiplier" in run_solve("--limit", "wear=4").stdout
    for options, status, message in [
        (["--limit", "wear=-1"], 3, "wear 0 (limit -1)"),
        (["--limit", "waer=1"], 2, "mean 'wear'"),
        (["--out", "policy.csv"], 2, "already exists"),
    ]:
        result = run_solve(*options)
        assert result.returncode == status and message in result.stderr and "Traceback" not in result.stderr


def test_csv_letter_case_and_padded_decimals(tmp_path):
    rows = [
        "STATE;ACTION;NEXT_STATE;PROBABILITY;REWARD;Fuel",
        "NEW;run;worn;1.000;10;1",
        "worn;run;worn;1.000;1;3",
        "Worn;repair;new;1.000;-2;0",
    ]
    (tmp_path / "pump.csv").write_text("\n".join(rows))
    model = sf.FiniteCMDP.read(tmp_path / "pump.csv", discount=0.5, start="new")
    solution = sf.solve(model, {"fuel": 2})
    assert (model.states, solution.value, solution.costs["fuel"]) == pytest.approx((2, 12, 4 / 3))
    (tmp_path / "units.csv").write_text("\n".join([rows[0], *(row + " kg" for row in rows[1:])]))
    with pytest.raises(sf.BadInput, match="'1 kg'"):
        sf.FiniteCMDP.read(tmp_path / "units.csv", discount=0.5)
