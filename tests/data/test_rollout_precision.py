"""A compiled rollout evaluates the policy in full float32, as its exports do."""

import re

import jax

from rollout_runners import open_rollout_runner
from toy_envs import CompiledBandit


def test_every_matrix_product_of_the_policy_has_the_highest_precision():
    with open_rollout_runner(CompiledBandit(), {}, batch_size=40) as (runner, actor, rng):
        trace = jax.make_jaxpr(lambda parameters: runner.collector.collect(parameters, 2, rng))
        products = re.findall(r"dot_general\[(.*?)\] \w", str(trace(actor.initial_parameters)), re.DOTALL)
    assert products and all("HIGHEST" in product for product in products)
