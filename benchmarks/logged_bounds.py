"""Certificates from logs: error rates on models with exact values, real logs, and ten million rows.

pip install --no-deps obp==0.4.1
"""

import resource
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow.csv
from scipy.stats import norm

import surefoot as sf
from benchmarks.harness import FIRST_SEED, format_table, get_seeds
from benchmarks.logged_applications import find_package_directory
from tests.support.logged_models import EpisodicModel, create_random_model, create_rare_action_model

DATASET_COUNT = 200
#: Each limit is this fraction of the true cost, so that every "met" is false.
LIMIT_FRACTION = 0.999
ERROR_CASES = ("good overlap", "heavy weights", "poor overlap", "rare costly action", "hidden state")
CPI_CASES = ERROR_CASES[:3]
ROW_COUNTS, BLOCK_ROWS = (1_000_000, 10_000_000), 100_000
ONE_SIDED_QUANTILE = norm.ppf(0.95)


def create_case(name):
    """Return a model, its logging policy, a target policy and the number of episodes in a log."""
    if name == "rare costly action":
        return create_rare_action_model(10), np.array([[0.9995, 0.0005]]), np.array([[0.97, 0.03]]), 1000
    model = create_random_model(1, horizon=20 if name == "heavy weights" else 8, end_probability=0.05)
    uniform, costliest = np.full((6, 3), 1 / 3), np.eye(3)[model.costs["wear"].argmax(axis=1)]
    if name == "poor overlap":
        return model, 0.02 * costliest + 0.49 * (1 - costliest), 0.5 * uniform + 0.5 * costliest, 1000
    if name == "hidden state":  # the log has no observation, so both policies ignore the state
        return model, uniform, np.tile([0.55, 0.3, 0.15], (6, 1)), 1000
    fraction = 0.6 if name == "heavy weights" else 0.15
    return model, uniform, (1 - fraction) * uniform + fraction * costliest, 1000


def sample_case_log(name, model, logging, episode_count, seed):
    data = model.sample_log(logging, episode_count, np.random.default_rng(seed))
    if name == "hidden state":
        data.observations[:] = 0
    return data


def count_false_certificates(name):
    """Count the logs on which each method claims that a cost is within a limit just below its true value."""
    model, logging, target, episode_count = create_case(name)
    exact, counts, overlaps = model.evaluate(target), np.zeros(4, int), []
    limit = LIMIT_FRACTION * exact["wear"]
    for seed in get_seeds(DATASET_COUNT):
        data = sample_case_log(name, model, logging, episode_count, seed)
        data.rewards = data.costs["wear"]  # the return's diagnostics are then those of the cost
        certificate = sf.certify(target, data, {"wear": limit})
        lower, upper = certificate.return_.lower, certificate.return_.upper
        counts += [
            certificate.verdict == "met",
            lower is not None and not lower <= exact["wear"] <= upper,
            certificate.return_.mean + ONE_SIDED_QUANTILE * certificate.return_standard_error <= limit,
            certificate.model_return <= limit,
        ]
        overlaps.append(certificate.overlap)
    return {"counts": counts, "overlap": np.mean(overlaps)}


def count_false_improvements(name, has_gain):
    """Without `has_gain`, no action changes the return. With it, the limit is the logging policy's cost."""
    model, logging, _, episode_count = create_case(name)
    if not has_gain:
        transitions, rewards = (
            np.broadcast_to(x[:, :1], x.shape) for x in (model.transitions, model.rewards)
        )
        model = EpisodicModel(transitions, model.start, rewards, model.costs, model.horizon)
    before, counts = model.evaluate(logging), np.zeros(3, int)
    limits = {"wear": LIMIT_FRACTION * before["wear"]} if has_gain else {}
    for seed in get_seeds(DATASET_COUNT):
        result = sf.cpi(
            sample_case_log(name, model, logging, 3 * episode_count, seed),
            start_policy=logging,
            limits=limits,
        )
        after = model.evaluate(result.policy)
        counts += [
            result.updates,
            result.guarantees.improves and after["return"] <= before["return"] + 1e-9,
            bool(result.guarantees.feasible) and after["wear"] > limits["wear"],
        ]
    return counts


def evaluate_open_bandit(campaign):
    """Bound the uniform policy's click rate from the Thompson sampler's log. It has a log of its own."""
    directory = find_package_directory("obp") / "dataset" / "obd"
    thompson, uniform = (
        sf.Dataset.read(
            directory / policy / campaign / f"{campaign}.csv", observations="position", actions="item_id",
            reward="click", episode="", probability="propensity_score", return_range=(0, 1),
        )
        for policy in ("bts", "random")
    )  # fmt: skip
    item_count = uniform.action_space.n
    certificate = sf.certify(np.full((4, item_count), 1 / item_count), thompson, {})
    return {
        "rows": len(thompson),
        "bounds": vars(certificate.return_),
        "effective_sample_size": certificate.effective_sample_size,
        "on_policy": uniform.rewards.mean(),
    }


def write_large_log(row_count, path):
    """Write 4 continuous observations and 3 actions, in interleaved episodes of 10 steps with text ids."""
    rng, rows = np.random.default_rng(FIRST_SEED), np.arange(BLOCK_ROWS)
    steps, episodes = np.divmod(rows, BLOCK_ROWS // 10)
    with path.open("wb") as file:
        for block in range(row_count // BLOCK_ROWS):
            observations, actions = (
                rng.normal(size=(4, BLOCK_ROWS)).round(3),
                rng.integers(3, size=BLOCK_ROWS),
            )
            columns = {f"observation_{index}": x for index, x in enumerate(observations)} | {
                "action": actions,
                "reward": observations[0] * (actions - 1),
                "cost:wear": actions / 2,
                "probability": np.full(BLOCK_ROWS, 0.333333),
                "episode": [f"line {episode} of day {block}" for episode in episodes.tolist()],
                "step": steps,
            }
            pyarrow.csv.write_csv(
                pyarrow.table(columns), file, pyarrow.csv.WriteOptions(include_header=not block)
            )


def certify_large_log(row_count):
    """Return the CPU seconds to read and to certify, and the peak megabytes of this process."""
    from surefoot.inference.policy_file import PolicySpec
    from surefoot.policies.neural import Actor, NetworkPolicy

    with tempfile.TemporaryDirectory() as directory:
        write_large_log(row_count, path := Path(directory, "log.csv"))
        start = time.process_time()
        data = sf.Dataset.read(path, step="step")
        read_seconds = time.process_time() - start
    actor = Actor.create(PolicySpec(data.observation_spec, data.action_spec, (64, 64), 1.0, 0))
    data.logging_policy = policy = NetworkPolicy(actor, actor.initial_parameters)
    verdict = sf.certify(policy, data, {"wear": 5.5}).verdict  # the cost's mean is 5
    certify_seconds = time.process_time() - start - read_seconds
    return [verdict, read_seconds, certify_seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024]


def format_error_tables(bench):
    results = bench.each(count_false_certificates, [(name,) for name in ERROR_CASES])
    header = [
        "Model",
        "Overlap",
        'False "met"',
        "Bounds miss the value",
        "t-interval misleads",
        "Fitted model misleads",
    ]
    rows = [[name, f"{x['overlap']:.0%}", *x["counts"]] for name, x in zip(ERROR_CASES, results, strict=True)]
    cases = [(name, has_gain) for name in CPI_CASES for has_gain in (False, True)]
    cpi_rows = [
        [name, "yes" if has_gain else "no", *counts]
        for (name, has_gain), counts in zip(cases, bench.each(count_false_improvements, cases), strict=True)
        if counts
    ]
    cpi_header = ["Model", "A gain exists", "Updates", "False `improves`", "False `feasible`"]
    return [format_table(header, rows), format_table(cpi_header, cpi_rows)]


def figures(bench):
    find_package_directory("obp")
    tables, campaigns = format_error_tables(bench), ("all", "men", "women")
    rows = [
        [
            name,
            f"{x['effective_sample_size']:.0f}",
            "{mean:.2%} ({lower:.2%} to {upper:.2%})".format(**x["bounds"]),
            f"{x['on_policy']:.2%}",
        ]
        for name, x in zip(
            campaigns, bench.each(evaluate_open_bandit, [(x,) for x in campaigns]), strict=True
        )
    ]
    tables.append(
        format_table(["Campaign", "Effective sample size", "Off-policy click rate", "On-policy"], rows)
    )
    results = bench.each(certify_large_log, [(row_count,) for row_count in ROW_COUNTS])
    rows = [
        [f"{row_count:,}", verdict, *(f"{value:,.0f}" for value in values)]
        for row_count, (verdict, *values) in zip(ROW_COUNTS, results, strict=True)
    ]
    header = ["Rows of CSV", "Verdict", "Reading, CPU s", "Certifying, CPU s", "Peak MB"]
    return "\n\n".join([*tables, format_table(header, rows)])
