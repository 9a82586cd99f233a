"""The compiled `train_step`, which an accelerator uses, against updates that are run step by step."""

import contextlib
import dataclasses
import functools
from unittest import mock

import jax
import numpy as np
import pytest

import surefoot as sf
from small_runs import SMALL_ALGORITHM
from surefoot.api import active_run
from surefoot.api.builder import build_training
from surefoot.api.run import UserCallables
from surefoot.api.train import create_run_definition
from surefoot.core.config import ALGORITHMS
from surefoot.jax_utils import compiled_function
from surefoot.training import lockstep
from surefoot.training.scanned_updates import ScannedUpdates, train_step
from toy_envs import CompiledBandit, CompiledDrift

LIMITS = {"effort": 5}
# 12 updates of staggered rollouts. A long Fisher solve would magnify rounding.
SETTINGS = {"steps": 3840, "num_envs": 64, "batch_size": 320, "evaluation_steps": 1, "log_info": ["late"]}
ALGORITHM = dataclasses.replace(SMALL_ALGORITHM, cg_iterations=3)


@contextlib.contextmanager
def imitate_accelerator(uses_scans=True):
    """Take an accelerator's branches on the CPU. Yield the mock that records each call of the scan."""
    with (
        mock.patch.object(jax, "default_backend", lambda: "gpu"),
        mock.patch.object(active_run, "is_on_accelerator", lambda: uses_scans),
        mock.patch.object(compiled_function, "is_on_accelerator", lambda: False),  # compiles sooner
        mock.patch.object(lockstep, "SECONDS_PER_CALL", 1e6),
        mock.patch.object(
            ScannedUpdates, "run_updates", autospec=True, side_effect=ScannedUpdates.run_updates
        ) as run_updates,
    ):
        yield run_updates


def drop_timings(metrics):
    return [line | {"seconds": None} for line in metrics]


@pytest.fixture(scope="module")
def scanned_run(tmp_path_factory):
    with imitate_accelerator() as run_updates:
        run = sf.train(CompiledDrift(), LIMITS, ALGORITHM, out=tmp_path_factory.mktemp("run"), **SETTINGS)
    assert [call.args[2] for call in run_updates.call_args_list] == [1, 11]
    return run


def test_scanned_run_matches_step_by_step_run(scanned_run, tmp_path):
    with imitate_accelerator(uses_scans=False):
        expected = sf.train(CompiledDrift(), LIMITS, ALGORITHM, out=tmp_path, **SETTINGS)
    for line, expected_line in zip(*map(drop_timings, (scanned_run.metrics, expected.metrics)), strict=True):
        assert list(line) == list(expected_line) and line.pop("status") == expected_line.pop("status")
        np.testing.assert_allclose(
            jax.tree.leaves(line), jax.tree.leaves(expected_line), rtol=1e-3, atol=1e-6
        )
    np.testing.assert_allclose(
        scanned_run.policy.parameters.weights, expected.policy.parameters.weights, atol=1e-4
    )
    episodes, expected_episodes = (
        np.loadtxt(path / "episodes.csv", delimiter=",", skiprows=1, usecols=range(5))
        for path in (scanned_run.folder, tmp_path)
    )
    assert len(episodes) == 9 * 16
    np.testing.assert_allclose(episodes, expected_episodes, rtol=1e-3)


def test_interrupt_inside_a_scan_resumes_bit_identically(scanned_run, tmp_path):
    def interrupt(metrics):
        if metrics["update"] == 2:  # while the episodes are being staggered
            raise KeyboardInterrupt

    with imitate_accelerator() as run_updates:
        with pytest.raises(KeyboardInterrupt):
            sf.train(CompiledDrift(), LIMITS, ALGORITHM, out=tmp_path, callback=interrupt, **SETTINGS)
        resumed = sf.resume(tmp_path, env=CompiledDrift())
    assert [call.args[2] for call in run_updates.call_args_list] == [1, 11, 1, 9]
    assert drop_timings(resumed.metrics) == drop_timings(scanned_run.metrics)
    assert resumed.policy.sha256 == scanned_run.policy.sha256


def test_invalid_value_inside_a_scan_is_named_and_not_learned_from(tmp_path):
    with imitate_accelerator(), pytest.raises(sf.BadInput, match=r"step 13\b.*reward is nan") as error:
        sf.train(CompiledDrift(fault_step=13), LIMITS, ALGORITHM, out=tmp_path, **SETTINGS)
    assert (tmp_path / "metrics.jsonl").read_text().count("\n") == 2
    assert np.isfinite(error.value.policy.parameters.weights).all()


@pytest.mark.parametrize(
    ("env", "limits", "algorithm"),
    [
        *((CompiledDrift(), LIMITS, name) for name in ALGORITHMS if name not in ("cpo", "sac-lagrangian")),
        (
            CompiledBandit(),
            {kind: sf.Limit(0.5, kind, cost="cost") for kind in ("step", "discounted", "probability")},
            sf.CPO(recurrent=True, shaping_weight=1),
        ),
    ],
)
def test_train_step_can_be_traced_and_preserves_the_types_of_its_state(env, limits, algorithm):
    definition = create_run_definition(env, limits, algorithm, None, UserCallables(), None, {"steps": 10**5})
    with build_training(definition, UserCallables(), start=None, progress=False) as setup:
        trainer, runner = setup.trainer, setup.runner
        carry = setup.loop.state._replace(window=None, candidates=None), runner.compiled_state
        randomness = runner.collector.draw_randomness(runner.rollout_length, setup.rng)
        with jax.enable_x64(True):
            step = functools.partial(train_step, trainer.learner, trainer.budget)
            outputs = jax.eval_shape(step, *carry, setup.power_model.limits, randomness)
            before, after = (
                jax.tree.map(lambda leaf: (leaf.shape, leaf.dtype), tree)
                for tree in (jax.eval_shape(lambda x: x, carry), outputs[:2])
            )
    assert before == after


def test_no_step_mask_of_a_traced_batch_is_a_compile_time_constant():
    """XLA evaluates a reduction of a constant element by element, which takes a minute for 4M steps."""
    definition = create_run_definition(CompiledDrift(), LIMITS, "cpo", None, UserCallables(), None, SETTINGS)
    with build_training(definition, UserCallables(), start=None, progress=False) as setup:
        runner = setup.runner
        randomness = runner.collector.draw_randomness(runner.rollout_length, setup.rng)

        def find_maximum(name, *arguments):
            return getattr(runner.trace_rollout(*arguments)[1].batch, name).argmax()

        with jax.enable_x64(True):
            for name in ("valid", "terminated", "truncated"):
                lowered = jax.jit(find_maximum, static_argnums=0).lower(
                    name, setup.loop.state.policy, runner.compiled_state, randomness
                )
                assert " reduce(" in lowered.compile().as_text(), name
