"""Training over scenarios: the supply chain at three mean demands, and the motor at three inductances."""

import functools
import itertools

import numpy as np

import surefoot as sf
from benchmarks.applications import load_application
from benchmarks.harness import format_table, get_seeds

SCENARIOS = {
    "supply_chain": {f"demand {demand}": {"mean_demand": demand} for demand in (17, 20, 23)},
    "motor": {f"{factor:.0%} inductance": {"q_inductance": factor * 1.2e-3} for factor in (0.7, 1.0, 1.3)},
}
STEPS, SEED_COUNT, TEST_EPISODES = 300_000, 3, 1000
# The base-stock level of each of the three stages, and then the last day on which each orders.
INITIAL_RULE, SEARCH_STEPS = (140, 170, 90, 26, 22, 21), (5, 10, 15, 1, 1, 1)
SCREENING_EPISODES = 60


def apply_base_stock(parameters, obs):
    position = np.array([obs[2] + obs[5:9].sum() - obs[1], obs[3] + obs[9:13].sum(), obs[4]])
    return np.clip(np.array(parameters[:3]) - position, 0, 60) * (obs[13] <= np.array(parameters[3:]))


def estimate_means(env, rule, episode_count):
    """Return the profit per episode and the fraction of days out of stock, on fixed seeds."""
    rows = []
    for seed in range(episode_count):
        (obs, _), has_ended = env.reset(seed=seed), False
        while not has_ended:
            obs, reward, terminated, truncated, info = env.step(rule(obs))
            rows.append((reward, info["stockout"]))
            has_ended = terminated or truncated
    rewards, stockouts = np.transpose(rows)
    return rewards.sum() / episode_count, stockouts.mean()


def evaluate_policy(name, policy, episode_count):
    task = load_application(name)
    certificate = sf.certify(
        policy,
        task.make_env,
        task.LIMITS,
        scenarios=SCENARIOS[name],
        episodes=episode_count,
        stop_early=False,
        seed=1,
        workers=0,
    )
    return summarize_certificate(certificate)


def summarize_certificate(certificate):
    costs = [cost.mean for cost in certificate.column_costs.values()]
    return {"verdict": certificate.verdict, "return": certificate.return_.mean, "costs": costs}


def find_best_base_stock():
    """Search by coordinates, then certify the rules that were tried in order, and return the first met."""
    task = load_application("supply_chain")
    *easier_envs, hardest_env = (task.make_env(**x) for x in SCENARIOS["supply_chain"].values())
    scores = {}

    def get_score(parameters):
        """Return minus the violation, and then the summed profit."""
        if parameters not in scores:
            rule = functools.partial(apply_base_stock, parameters)
            profit, stockout = estimate_means(hardest_env, rule, SCREENING_EPISODES)
            if (slack := task.LIMITS["stockout"].value - stockout) >= 0:
                profit += sum(estimate_means(env, rule, SCREENING_EPISODES // 4)[0] for env in easier_envs)
            scores[parameters] = min(slack, 0), profit
        return scores[parameters]

    best, previous = INITIAL_RULE, None
    while best != previous:
        previous = best
        for offset in [*np.diag(SEARCH_STEPS), *-np.diag(SEARCH_STEPS)]:
            while get_score(neighbor := tuple((best + offset).tolist())) > get_score(best):
                best = neighbor
    for parameters in sorted(scores, key=get_score, reverse=True):
        rule = functools.partial(apply_base_stock, parameters)
        if (result := evaluate_policy("supply_chain", rule, TEST_EPISODES))["verdict"] == "met":
            return result | {"parameters": parameters}
    raise RuntimeError("No base-stock rule that was tried meets the limit in every scenario.")


def train_and_test(name, uses_scenarios, seed, steps=STEPS, episode_count=TEST_EPISODES):
    """Return the run's own verdict, and an independent test of its policy in every scenario."""
    task = load_application(name)
    run = sf.train(
        task.make_env,
        task.LIMITS,
        scenarios=SCENARIOS[name] if uses_scenarios else None,
        steps=steps,
        seed=seed,
        workers=0,
    )
    return evaluate_policy(name, run.policy, episode_count) | {"run_verdict": run.certificate.verdict}


def figures(bench):
    def format_row(name, policy, result):
        costs = ", ".join(f"{cost:.2%}" for cost in result["costs"])
        return [
            name,
            policy,
            result.get("run_verdict", ""),
            result["verdict"],
            f"{result['return']:.4g}",
            costs,
        ]

    (rule,) = bench.each(find_best_base_stock, [()])
    rows = [format_row("supply_chain", f"best base-stock rule, {rule['parameters']}", rule)] if rule else []
    cases = list(itertools.product(SCENARIOS, (False, True), get_seeds(SEED_COUNT)))
    for (name, uses_scenarios, seed), result in zip(cases, bench.each(train_and_test, cases), strict=True):
        if result:
            rows.append(
                format_row(name, f"{'scenarios' if uses_scenarios else 'nominal only'}, seed {seed}", result)
            )
    header = ["Task", "Policy", "The run's verdict", "Test in all scenarios", "Mean return", "Cost in each"]
    return format_table(header, rows)
