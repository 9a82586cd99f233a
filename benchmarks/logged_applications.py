"""CPI from logs: ICU-Sepsis with its clinicians' policy, and the supply chain with a dithered controller.

pip install icu-sepsis==2.0.1
"""

import importlib.util
from pathlib import Path

import numpy as np

import surefoot as sf
from benchmarks.applications import load_application
from benchmarks.harness import Unavailable, format_table, get_seeds
from tests.support.logged_models import EpisodicModel

SEPSIS_EPISODES, SEPSIS_STATES, SEPSIS_HORIZON = 100_000, 713, 500
#: The dose of an action is the sum of its levels, 0 to 4, of fluids and of vasopressors.
SEPSIS_DOSES = np.add.outer(np.arange(5.0), np.arange(5.0)).ravel()
#: The first limit on stockouts is the suite's.
DITHER_STD, DITHERED_EPISODES, STOCKOUT_LIMITS = 10.0, 6000, (0.05, 0.1)
CONFIRMATION_EPISODES = 1000


def find_package_directory(name):
    if not (spec := importlib.util.find_spec(name)):
        raise Unavailable(f"the package {name}")
    return Path(spec.origin).parent


def load_sepsis():
    """Return the model and the clinicians' policy. The last three states end an episode."""
    arrays = np.load(find_package_directory("icu_sepsis") / "envs" / "assets" / "dynamics.npz")
    transitions, start, rewards, policy = (
        arrays[key][:SEPSIS_STATES] for key in ("tx_mat", "d_0", "r_mat", "expert_policy")
    )
    costs = {"dose": np.broadcast_to(SEPSIS_DOSES, policy.shape)}
    return EpisodicModel(transitions, start / start.sum(), rewards, costs, SEPSIS_HORIZON), policy


def improve_sepsis(seed, dose_fraction, is_policy_known):
    """`dose_fraction` sets a limit relative to the clinicians' mean dose per episode, or is None."""
    model, clinicians = load_sepsis()
    data, before = (
        model.sample_log(clinicians, SEPSIS_EPISODES, np.random.default_rng(seed)),
        model.evaluate(clinicians),
    )
    limits = {"dose": dose_fraction * before["dose"]} if dose_fraction else {}
    result = sf.cpi(data, start_policy=clinicians if is_policy_known else None, limits=limits)
    after = model.evaluate(result.policy) if result.updates else before
    return {
        "certified_gain": result.comparison.return_.lower,
        "true_gain": after["return"] - before["return"],
        "dose_fraction": after["dose"] / before["dose"],
    }


def improve_supply_chain(seed):
    """Record a log, improve on it under each limit, and run every policy on the same fresh resets."""
    task = load_application("supply_chain")
    logging_policy = sf.Dither(task.baseline_policy, DITHER_STD)
    data = sf.record(logging_policy, task.make_env, DITHERED_EPISODES, seed, costs=["stockout"])

    def simulate_policy(policy):
        log = sf.record(policy, task.make_env, CONFIRMATION_EPISODES, seed + 10_000, costs=["stockout"])
        return np.add.reduceat(log.rewards, log.offsets[:-1]), log.costs["stockout"].mean()

    (logged_returns, _), results = simulate_policy(logging_policy), []
    for limit in STOCKOUT_LIMITS:
        result = sf.cpi(data, limits={"stockout": sf.Limit(limit, "step")})
        returns, stockout_rate = simulate_policy(result.policy)
        gains = returns - logged_returns
        results.append(
            {
                "logged_return": logged_returns.mean(),
                "certified_gain": result.comparison.return_.lower,
                "gain": gains.mean(),
                "gain_error": gains.std() / np.sqrt(len(gains)),
                "stockout_rate": stockout_rate,
            }
        )
    return results


def format_seeds(results, template):
    return ", ".join(template.format(**result) for result in results if result)


def format_sepsis_table(bench):
    columns = {
        "Certified gain": "{certified_gain:.4f}",
        "True gain in survival": "{true_gain:.4f}",
        "True dose / clinicians'": "{dose_fraction:.2f}",
    }
    rows = []
    for fraction, is_known in ((None, True), (None, False), (1.0, True), (0.9, True)):
        results = bench.each(improve_sepsis, [(seed, fraction, is_known) for seed in get_seeds(3)])
        given = "the clinicians' policy" if is_known else "the logged probabilities"
        rows.append([given, fraction or "none", *(format_seeds(results, x) for x in columns.values())])
    return format_table(["Given", "Dose limit / clinicians'", *columns], rows)


def format_supply_chain_table(bench):
    columns = {
        "Logged return": "{logged_return:.0f}",
        "Certified gain": "{certified_gain:.2f}",
        "Gain in the simulator": "{gain:.1f} ± {gain_error:.1f}",
        "Stockouts in the simulator": "{stockout_rate:.3f}",
    }
    seed_results = [*filter(None, bench.each(improve_supply_chain, [(seed,) for seed in get_seeds(3)]))]
    rows = [
        [limit, *(format_seeds([results[index] for results in seed_results], x) for x in columns.values())]
        for index, limit in enumerate(STOCKOUT_LIMITS)
    ]
    return format_table(["Supply chain's stockout limit", *columns], rows)


def figures(bench):
    find_package_directory("icu_sepsis")
    return f"{format_sepsis_table(bench)}\n\n{format_supply_chain_table(bench)}"
