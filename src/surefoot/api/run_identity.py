"""What a run directory records about the task that was trained and the evaluations that it has had."""

import hashlib

import msgspec

from surefoot.algorithms.defaults import get_resolved_settings
from surefoot.api.builder import TrainingSetup
from surefoot.api.policy_fingerprint import get_policy_fingerprint
from surefoot.policies.neural import NetworkPolicy
from surefoot.storage.config_file import ChosenSettings
from surefoot.storage.identity_file import RunIdentity, find_differences, read_identity
from surefoot.storage.run_directory import RunDirectory


def initialize_run_directory(directory: RunDirectory, setup: TrainingSetup) -> None:
    """Write `config.toml` and `identity.json`, and open the logs for the next update."""
    definition, counters = setup.definition, setup.loop.state.counters
    chosen = ChosenSettings(
        env_name=setup.runner.env_spec.labels.task or setup.runner.env_spec.name,
        num_envs=setup.num_envs,
        batch_size=setup.batch_size,
        evaluation_steps=setup.power_model.steps,
        replay=setup.algorithm.uses_replay,
    )
    resolved = get_resolved_settings(definition.algorithm, setup.trainer.learner.agent.config)
    config_text = definition.to_toml(msgspec.to_builtins(chosen) | resolved)
    task, previous = setup.task_identity, read_identity(directory.path)
    identity = msgspec.structs.replace(
        definition.create_identity(config_text, task.fingerprints, task.source_files, directory.path),
        training_digest=_get_training_digest(setup, previous),
        attempts=previous.attempts,
    )
    directory.begin_training(
        config_text=config_text,
        identity=identity,
        limits=definition.column_limits,
        run_config=definition.run_config,
        update_count=counters.updates,
        step_count=counters.steps,
    )
    start = setup.references.start_policy
    if start and isinstance(start.policy, NetworkPolicy) and not counters.updates:
        directory.save_start_policy(start.policy)


def get_evaluation_digest(setup: TrainingSetup) -> str | None:
    """Hash what determines the final evaluation's episodes, or return None if they are not reproducible."""
    fingerprints, definition, state = setup.task_identity.fingerprints, setup.definition, setup.loop.state
    if "behavior" not in fingerprints or definition.run_config.time_limit:  # timing decides the sample size
        return None
    candidates = [
        setup.get_current_policy().sha256,
        *(int(candidate.update) for candidate in state.candidates),
    ]
    if start := setup.references.start_policy:
        candidates.append(get_policy_fingerprint(start.policy))
    inputs = (
        fingerprints,
        definition.run_config,
        definition.algorithm,
        int(state.counters.steps),
        candidates,
    )
    return hashlib.sha256(msgspec.json.encode(inputs)).hexdigest()


def _get_training_digest(setup: TrainingSetup, previous: RunIdentity) -> str | None:
    if not setup.loop.state.counters.updates:
        return setup.training_digest
    if "behavior" in find_differences(previous.fingerprints, setup.task_identity.fingerprints):
        # The earlier updates used another environment, so reports must not pool this run with others.
        return hashlib.sha256(
            f"{previous.training_digest}{previous.fingerprints['behavior']}".encode()
        ).hexdigest()
    return previous.training_digest
