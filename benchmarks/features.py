"""Each feature through Python and the command line, on a usual input and on one ten times as large.

A case takes `Inputs`, and returns a call and the arguments of the equivalent command, or None if there is
none. Both write to the current directory.
"""

import contextlib
import tempfile
from functools import partial

import numpy as np

import surefoot as sf
from benchmarks.feature_inputs import CONTROLLER, DITHER_STD, ENV, LOGGED_EPISODE_LENGTH, ROBOT_TASK, Inputs
from benchmarks.harness import format_table, measure_command, time_call, use_empty_cache
from benchmarks.wide_env import control

ACTION_CALL_COUNT = 10_000


def to_options(**arguments):
    return [f"--{name.replace('_', '-')}" + f"={x}" * (x is not True) for name, x in arguments.items()]


def make_check_case(inputs):
    task, options = inputs.get_task()
    return partial(sf.check_env, ENV, **task), ["check", ENV, *options]


def make_train_case(inputs, variant=None):
    """The replay learner has a section of its own."""
    task, options = inputs.get_task(1 if variant == "deterministic" else inputs.actions)
    algorithm = sf.CPO(hidden_sizes=(inputs.width, 32), replay=False, recurrent=variant == "recurrent")
    options += [f"--set=hidden_sizes=[{inputs.width},32]", "--no-replay", "--quiet"]
    options += ["--recurrent"] * algorithm.recurrent
    settings = {"steps": inputs.steps}
    if variant == "history":
        settings["history"] = inputs.history
    elif variant == "deterministic":
        settings |= {"deterministic": True, "baseline": CONTROLLER}
    elif variant == "scenarios":
        task["scenarios"] = {f"s{i}": {"load": 1 - i / 100} for i in range(inputs.scenarios)}
        options += [f"--scenario={name}:load={x['load']}" for name, x in task["scenarios"].items()]
    call = partial(sf.train, ENV, algorithm=algorithm, out="a", progress=False, **task, **settings)
    return call, ["train", ENV, *options, *to_options(out="b", **settings)]


def make_sweep_case(inputs):
    settings = {"seeds": inputs.seeds, "steps": inputs.steps}
    return partial(sf.sweep, ROBOT_TASK, out="a", **settings), [
        "sweep",
        ROBOT_TASK,
        *to_options(out="b", **settings),
    ]


def make_certify_case(inputs):
    """With no limit to decide, every episode is run."""
    task, options = inputs.get_task()
    call = partial(sf.certify, control, ENV, {}, episodes=inputs.episodes, env_kwargs=task["env_kwargs"])
    options = [x for x in options if not x.startswith("--limit")] + to_options(episodes=inputs.episodes)
    return call, ["certify", CONTROLLER, "--env", ENV, "--no-limits", *options]


def make_compare_case(inputs):
    task, options = inputs.get_task()
    call = partial(sf.compare, control, CONTROLLER, ENV, episodes=inputs.episodes, **task)
    options += to_options(env=ENV, against=CONTROLLER, episodes=inputs.episodes)
    return call, ["certify", CONTROLLER, *options]


def make_sampled_cpi_case(inputs):
    task, options = inputs.get_task(length=LOGGED_EPISODE_LENGTH)
    settings = {"start_policy": CONTROLLER, "max_steps": inputs.steps}
    call = partial(sf.cpi, ENV, out="a", progress=False, **task, **settings)
    return call, ["cpi", ENV, "--quiet", *options, *to_options(out="b", **settings)]


def make_record_case(inputs):
    policy, episodes = sf.Dither(control, DITHER_STD), inputs.episodes
    options = to_options(env=ENV, episodes=episodes, costs="cost0", dither=DITHER_STD, out="b.parquet")
    call = partial(sf.record, policy, ENV, episodes, costs=["cost0"], out="a.parquet")
    return call, ["record", CONTROLLER, *options]


def make_dataset_case(inputs, suffix):
    return partial(sf.Dataset.read, inputs.get_log(suffix)), ["dataset", inputs.get_log(suffix)]


def make_logged_case(inputs, feature):
    log, (task, options) = inputs.get_log(), inputs.get_task(length=2 * LOGGED_EPISODE_LENGTH)
    limits, options = task["limits"], [x for x in options if x.startswith("--limit")]
    if feature == "cpi":
        arguments = ["cpi", log, *options, *to_options(start_policy=CONTROLLER, out="b")]
        return lambda: sf.cpi(sf.Dataset.read(log), start_policy=control, limits=limits, out="a"), arguments
    policy, options = sf.Dither(control, 0.25), options + to_options(logging_policy=CONTROLLER, dither=0.25)
    arguments = ["certify", CONTROLLER, "--data", log, *options]
    return lambda: sf.certify(policy, sf.Dataset.read(log, logging_policy=control), limits), arguments


def make_model_case(inputs, suffix, feature="solve", limit=None, **criterion):
    path, limits = inputs.get_model(suffix), {"a": limit} if limit else {}
    criterion = (criterion or {"discount": 0.99}) | {"start": 0}
    options = [*to_options(**criterion), *[f"--limit=a={limit}"] * len(limits), "--quiet"]
    function = partial(getattr(sf, feature), limits=limits, progress=False)
    return lambda: function(sf.FiniteCMDP.read(path, **criterion)), [feature, path, *options]


def make_export_case(inputs, suffix):
    run = inputs.get_run()
    return lambda: sf.export(run, f"a{suffix}"), ["export", run, f"--out=b{suffix}"]


def make_act_case(inputs):
    run, observations = inputs.get_run(), np.zeros((ACTION_CALL_COUNT, inputs.features), np.float32)
    return lambda: list(map(sf.load(run).act, observations)), None


def make_report_case(inputs):
    runs = inputs.get_run_copies()
    return lambda: sf.report(*runs, out="a.html"), ["report", *runs, "--out=b.html"]


def make_replay_case(inputs):
    run, steps = inputs.get_robot_run(), inputs.frames
    return lambda: sf.replay(run, "a.gif", steps=steps), ["replay", run, f"--steps={steps}", "--out=b.gif"]


# Title -> the case, and the fields of `Inputs` that are multiplied by 10, one at a time.
CASES = {
    "`check`": (make_check_case, "features"),
    "`train`": (make_train_case, "steps features actions limits width"),
    "`train` in scenarios": (partial(make_train_case, variant="scenarios"), "scenarios"),
    "`train` with history": (partial(make_train_case, variant="history"), "history"),
    "`train`, recurrent": (partial(make_train_case, variant="recurrent"), "steps"),
    "`train`, deterministic, with a baseline": (partial(make_train_case, variant="deterministic"), "steps"),
    "`sweep`": (make_sweep_case, "seeds"),
    "`certify` a controller": (make_certify_case, "episodes features"),
    "`compare` controllers": (make_compare_case, "episodes limits"),
    "`cpi` on a simulator": (make_sampled_cpi_case, "steps"),
    "`record`": (make_record_case, "episodes"),
    "Read a CSV log": (partial(make_dataset_case, suffix=".csv"), "rows features"),
    "Read a Parquet log": (partial(make_dataset_case, suffix=".parquet"), "rows"),
    "`certify` from a log": (partial(make_logged_case, feature="certify"), "rows features limits"),
    "`cpi` from a log": (partial(make_logged_case, feature="cpi"), "rows"),
    "`solve`, discounted": (partial(make_model_case, suffix=".npz", limit=40), "states"),
    "`solve`, average": (partial(make_model_case, suffix=".npz", limit=0.4, average=True), "states"),
    "`solve`, total": (
        partial(make_model_case, suffix=".npz", discount=1, terminal=899, minimise=True),
        "states",
    ),
    "`solve`, horizon": (partial(make_model_case, suffix=".npz", limit=20, horizon=50), "states"),
    "`solve` from CSV": (partial(make_model_case, suffix=".csv"), "states"),
    "`solve` from PRISM": (partial(make_model_case, suffix=".tra"), "states"),
    "`solve` from DRN": (partial(make_model_case, suffix=".drn"), "states"),
    "`cpi` on a model": (partial(make_model_case, suffix=".npz", feature="cpi"), "states"),
    "`export` to C": (partial(make_export_case, suffix=".c"), "features"),
    "`export` to ONNX": (partial(make_export_case, suffix=".onnx"), "features"),
    f"`load`, and {ACTION_CALL_COUNT:,} actions": (make_act_case, "features"),
    "`report`": (make_report_case, "runs"),
    "`replay`": (make_replay_case, "frames"),
}


def list_sizes():
    """Yield the title, the scaled field and its usual value for each row of the table."""
    for title, (_, names) in CASES.items():
        yield from ((title, name, getattr(Inputs, name)) for name in names.split())


def prepare_inputs():
    """Write every input in a process of its own, as a command's peak memory includes its parent's."""
    for title, name, size in list_sizes():
        call, _ = CASES[title][0](Inputs())
        CASES[title][0](Inputs(**{name: 10 * size}))
        if name == "states":  # Bellman kernels are compiled once per installation, not in the emptied cache
            call()


def measure_case(title, sizes):
    """Return the seconds in Python, and the command's seconds and peak megabytes."""
    call, arguments = CASES[title][0](Inputs(**sizes))
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        usage = measure_command(*arguments) if arguments else {}
        with use_empty_cache():
            return time_call(call)[0], usage.get("seconds"), usage.get("memory")


def figures(bench):
    bench.alone(prepare_inputs)
    usual = dict(zip(CASES, bench.each(measure_case, [(title, {}) for title in CASES]), strict=True))
    scaled = bench.each(measure_case, [(title, {name: 10 * size}) for title, name, size in list_sizes()])
    rows = []
    for (title, name, size), result in zip(list_sizes(), scaled, strict=True):
        pair = (x or [None] * 3 for x in (usual[title], result))  # a skipped case gives None
        cells = [
            ", ".join(f"{value:,.{digits}f}" for value in values if value is not None)
            for *values, digits in zip(*pair, (1, 1, 0), strict=True)
        ]
        rows.append([title, f"{size:,} {name}", *cells])
    return format_table(["Feature", "Usual size", "Seconds in Python", "As a command", "Its peak MB"], rows)
