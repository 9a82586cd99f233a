"""End-to-end training throughput on MuJoCo, against that of the physics alone and of OmniSafe's CPO."""

import surefoot as sf
from benchmarks.harness import FIRST_SEED, format_table, get_option, time_call
from benchmarks.runs import STEPS, get_run_directory, get_task_title, time_train_command
from benchmarks.speed import measure_omnisafe_throughput

STEPS_BY_TASK = {
    "SafetyHopperVelocity-v1": STEPS,
    "SafetyHalfCheetahVelocity-v1": STEPS,
    "SafetyCarGoal1-v0": 2 * 10**6,
}


def measure_physics_throughput(task, steps=600, num_envs=64):
    """Return steps per second under the trained policy, counting only the time in MuJoCo's `step`."""
    envs, policy = (
        sf.make_vector(task, num_envs),
        sf.load(get_run_directory(task, FIRST_SEED, STEPS_BY_TASK[task])),
    )
    batch, durations = envs.simulation.physics.batch, []
    original_step = batch.step
    batch.step = lambda **options: durations.append(time_call(original_step, **options)[0])
    obs, _ = envs.reset(seed=0)
    for _ in range(steps):
        obs = envs.step(policy.act(obs))[0]
    return num_envs * steps / sum(durations)


def figures(bench):
    get_option("peer")
    rows = []
    for task, steps in STEPS_BY_TASK.items():
        run = bench.alone(time_train_command, task, FIRST_SEED, steps)
        training_rate = (steps + run["certificate"]["steps"]) / run["seconds"]
        physics_rate = bench.alone(measure_physics_throughput, task)
        peer_rate = bench.alone(measure_omnisafe_throughput, task, [(1, 2), (1, 10)])
        rows.append([
            get_task_title(task), f"{steps // 10**6}M", f"{training_rate:,.0f}", f"{physics_rate:,.0f}",
            f"{training_rate / physics_rate:.0%}", f"{peer_rate:,.0f}", f"{training_rate / peer_rate:.1f}",
            f"{run['memory']:.0f}",
        ])  # fmt: skip
    header = [
        "Task",
        "Steps",
        "Steps per second",
        "Physics only",
        "Fraction",
        "OmniSafe's",
        "Ratio",
        "Peak MB",
    ]
    return format_table(header, rows)
