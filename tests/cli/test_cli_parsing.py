"""Parsing of command-line options and config files."""

import pytest

import surefoot as sf
from surefoot.cli.parsing import parse_count, parse_limit_lists, parse_setting_lists
from surefoot.cli.run_arguments import build_train_arguments, merge_limits
from surefoot.storage.config_file import read_config


@pytest.mark.parametrize("text", ["2500000", "2.5M", "2.5m", "2500k", "2.5e6", "2_500_000", "2,500,000"])
def test_parse_count(text):
    assert parse_count("steps", text) == 2_500_000


@pytest.mark.parametrize("text", ["2,5M", "1.5", "-3", "", "1e999"])
def test_parse_count_rejects_invalid_text(text):
    with pytest.raises(sf.BadInput):
        parse_count("steps", text)


def test_parse_sweep_lists():
    assert parse_limit_lists(["cost=10,25/step:0..1000"]) == {
        "cost": [sf.Limit(value, "step", cost="cost", bounds=(0, 1000)) for value in (10, 25)]
    }
    for text, values in {
        "25,100": [25, 100],
        "100,200": [100, 200],
        "2, 500": [2, 500],
        "0,5": [0, 5],
    }.items():
        assert [limit.value for limit in parse_limit_lists([f"heat={text}"])["heat"]] == values
    for text in ("1,000", "2,500", "10,000/step", "1,250,000", "1,000.5:0..5000", "500,1,000"):
        with pytest.raises(sf.BadInput, match="ambiguous"):
            parse_limit_lists([f"heat={text}"])
    with pytest.raises(sf.BadInput, match="ambiguous"):
        parse_setting_lists(["batch_size=4,000"])


@pytest.mark.parametrize("algorithm", [None, "cpo", "pcpo"])
def test_options_override_only_their_config_values(algorithm, tmp_path):
    config = tmp_path / "run.toml"
    config.write_text('env = "X-v0"\n[limits]\nheat = "5:0..50"\nwear = 2\n[algorithm]\nmax_kl = 0.003')
    arguments = build_train_arguments(config=config, limits=["heat=9"], algorithm=algorithm)
    assert arguments["limits"] == {
        "heat": sf.Limit(9, cost="heat", bounds=(0, 50)),
        "wear": sf.Limit(2, cost="wear"),
    }
    assert arguments["algorithm"] == (sf.PCPO if algorithm == "pcpo" else sf.CPO)(max_kl=0.003)


def test_limit_option_changes_only_the_limit_of_its_kind():
    stored = merge_limits({}, ["heat=5", "heat=0.5/step"], no_limits=False)
    merged = merge_limits(stored, ["heat=0.1/step", "heat=3/discounted"], no_limits=False)
    assert {name: x.value for name, x in merged.items()} == {
        "heat": 5,
        "heat/step": 0.1,
        "heat/discounted": 3,
    }


def test_config_with_bom_and_crlf(tmp_path):
    text = 'env = "CartPole-v1"\n[limits]\nheat = 25\nwear = "0.1/step"\n[algorithm]\nmax_kl = 0.02\n'
    (tmp_path / "run.toml").write_text(text, "utf-8-sig", newline="\r\n")
    limits = {"heat": sf.Limit(25), "wear": sf.Limit(0.1, "step")}
    assert read_config(tmp_path / "run.toml")[0] == {
        "env": "CartPole-v1",
        "limits": limits,
        "algorithm": sf.CPO(max_kl=0.02),
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("step = 5", "Did you mean 'steps'"),
        ("format_version = 99", "version is 99"),
        ("[algorithm]\nmaxkl = 1", "'max_kl'"),
        ("steps: 5", "line 1"),
    ],
)
def test_config_error_names_the_file(text, message, tmp_path):
    (tmp_path / "run.toml").write_text(text)
    with pytest.raises(sf.BadInput, match=f"run.toml.*{message}"):
        read_config(tmp_path / "run.toml")
