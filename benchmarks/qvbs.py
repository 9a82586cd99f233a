"""`sf.solve` compared with Storm's sound methods, on the Quantitative Verification Benchmark Set."""

import importlib.util
import statistics
import tempfile
from pathlib import Path

import surefoot as sf
from benchmarks.harness import Unavailable, format_table, get_option, time_call

#: Storm's relative precision, which is the target gap of `sf.solve`.
PRECISION = "1/100000000"
SOUND_METHODS = ("interval_iteration", "sound_value_iteration", "optimistic_value_iteration")
REPETITIONS = 5

#: For each property, its operator and its goal states. A name in braces is a condition on every process.
PROPERTIES = {
    ("consensus", "c2"): ("Pmin", "{finished} & {ones}"),
    ("consensus", "disagree"): ("Pmax", "{finished} & !({agree})"),
    ("consensus", "steps_max"): ('R{"steps"}max', "{finished}"),
    ("consensus", "steps_min"): ('R{"steps"}min', "{finished}"),
    ("csma", "time_max"): ('R{"time"}max', "s1=4 & s2=4"),
    ("csma", "time_min"): ('R{"time"}min', "s1=4 & s2=4"),
    ("firewire", "time_max"): ('R{"time"}max', "(s1=8 & s2=7) | (s1=7 & s2=8)"),
    ("firewire", "time_min"): ('R{"time"}min', "(s1=8 & s2=7) | (s1=7 & s2=8)"),
    ("firewire_abst", "time_max"): ('R{"time"}max', "s=9"),
    ("firewire_abst", "time_min"): ('R{"time"}min', "s=9"),
    ("firewire_dl", "deadline"): ("Pmin", "s=9"),
    ("wlan", "time_max"): ('R{"time"}max', "s1=12 & s2=12"),
    ("wlan", "cost_min"): ('R{"cost"}min', "s1=12 & s2=12"),
    ("zeroconf", "correct_max"): ("Pmax", "l=4 & ip=1"),
    ("zeroconf", "correct_min"): ("Pmin", "l=4 & ip=1"),
    ("brp", "p1"): ("P", "s=5"),
    ("brp", "p2"): ("P", "s=5 & srep=2"),
    ("nand", "reliable"): ("P", "s=4 & z/N<0.1"),
    ("crowds", "positive"): ("P", "observe0>1"),
}
#: The model file, its constants, and the published exact value of each property.
REFERENCES = [
    ("consensus.2", "K=16", {"c2": 0.484375000003638, "disagree": 0.015624999941792339, "steps_max": 3267}),
    ("consensus.4", "K=2", {"c2": 325 / 1024, "disagree": 0.29443185428958624, "steps_min": 192}),
    ("consensus.4", "K=4", {"c2": 852021 / 2097152, "disagree": 0.15607306398806395, "steps_max": 1083}),
    ("csma.2-2", "", {"time_max": 70.66575976616393, "time_min": 66.99932286267479}),
    ("csma.2-4", "", {"time_max": 78.97127495477508, "time_min": 75.6507832907687}),
    ("csma.2-6", "", {"time_max": 89.26394168264682, "time_min": 84.59041297282278}),
    ("firewire.false", "delay=3,deadline=200", {"time_max": 299, "time_min": 138.25}),
    ("firewire.false", "delay=36,deadline=800", {"time_max": 365, "time_min": 138.25}),
    ("firewire_abst", "delay=3", {"time_max": 299, "time_min": 135.25}),
    ("firewire_abst", "delay=36", {"time_max": 365, "time_min": 102.25}),
    ("firewire_dl", "delay=3,deadline=200", {"deadline": 1 / 2}),
    ("firewire_dl", "delay=3,deadline=400", {"deadline": 25 / 32}),
    ("wlan.0", "COL=0", {"time_max": 79630 / 21, "cost_min": 7625}),
    ("wlan.2", "COL=0", {"time_max": 1478690075 / 380928, "cost_min": 7625}),
    (
        "zeroconf",
        "N=1000,K=8,reset=true",
        {"correct_max": 4.801363180722697e-08, "correct_min": 5.040105212929839e-09},
    ),
    (
        "zeroconf",
        "N=1000,K=2,reset=false",
        {"correct_max": 0.001060796942774321, "correct_min": 6859 / 64030859},
    ),
    ("brp", "N=64,MAX=5", {"p1": 4.482058790996953e-08, "p2": 7.003216706440841e-10}),
    ("nand", "N=20,K=1", {"reliable": 0.28641904638485044}),
    ("nand", "N=20,K=2", {"reliable": 0.4128626239673106}),
    ("crowds", "TotalRuns=6,CrowdSize=5", {"positive": 0.19916173482259542}),
    ("crowds", "TotalRuns=5,CrowdSize=10", {"positive": 0.10478678887151971}),
]


def build_instance(name, constants, property_name):
    """Return Storm's model and property, and the model as Surefoot reads it from Storm's DRN export."""
    import stormpy.io

    operator, goal = PROPERTIES[name.split(".")[0], property_name]
    if name.startswith("consensus"):
        conditions = {"finished": "pc{}=3", "ones": "coin{}=1", "agree": "coin1=coin{}"}
        processes = range(1, int(name[-1]) + 1)
        goal = goal.format(**{key: " & ".join(map(x.format, processes)) for key, x in conditions.items()})
    source = next(Path(get_option("qvbs")).rglob(f"{name}.prism")).read_text(errors="replace")
    with tempfile.TemporaryDirectory() as directory:
        program_path, export_path = Path(directory, "model.prism"), Path(directory, "model.drn")
        program_path.write_text(f'{source}\nlabel "goal" = {goal};\n')
        program = stormpy.parse_prism_program(str(program_path))
        properties = stormpy.parse_properties(f'{operator}=? [F "goal"]', program)
        program, properties = stormpy.instantiate_constants(program, constants, properties)
        storm_model = stormpy.build_model(program, properties)
        stormpy.io.export_to_drn(storm_model, str(export_path))
        reward = "reach" if operator.startswith("P") else operator.split('"')[1]
        model = sf.FiniteCMDP.read(export_path, reward=reward, goal="goal", minimise=operator.endswith("min"))
    return storm_model, properties[0], model


def create_environment(method):
    import stormpy
    from stormpy import environments

    environment = environments.sound()
    solver = environment.solver()
    for options, methods in (
        (solver.min_max(), environments.MinMaxMethod),
        (solver.native(), environments.NativeLinearEquationSolverMethod),
    ):
        options.precision = stormpy.Rational(PRECISION)
        if method:
            options.method = getattr(methods, method.upper())
            solver.set_linear_equation_solver_type(environments.EquationSolverType.NATIVE)
    return environment


def measure_instance(name, constants, property_name):
    """Return the state count, the value, its gap, the seconds, and Storm's least seconds with its method."""
    import stormpy

    storm_model, storm_property, model = build_instance(name, constants, property_name)
    seconds, solution = min((time_call(sf.solve, model) for _ in range(REPETITIONS)), key=lambda x: x[0])

    def time_storm(method):
        environment = create_environment(method)
        return time_call(stormpy.model_checking, storm_model, storm_property, environment=environment)[0]

    # None is Storm's default sound method, which is topological.
    storm_seconds, method = min(((time_storm(x), x) for x in (None, *SOUND_METHODS)), key=lambda x: x[0])
    storm_seconds = min(storm_seconds, *(time_storm(method) for _ in range(REPETITIONS - 1)))
    return model.states, solution.value, solution.gap, seconds, storm_seconds, method or "topological"


def measure_instances():
    """One process measures them all, so that the kernels are loaded once."""
    return [
        [name, constants, property_name, reference, *measure_instance(name, constants, property_name)]
        for name, constants, references in REFERENCES
        for property_name, reference in references.items()
    ]


def figures(bench):
    get_option("qvbs")
    if not importlib.util.find_spec("stormpy"):
        raise Unavailable("pip install stormpy")
    rows, ratios = [], []
    for name, constants, key, reference, states, value, gap, seconds, peer, method in bench.alone(
        measure_instances
    ):
        ratios.append(peer / seconds)
        rows.append(
            [f"{name} {constants}", key, f"{states:,}", f"{abs(value / reference - 1):.0e}",
             f"{gap / reference:.0e}", f"{seconds:.2g}", f"{peer:.2g}, {method.replace('_', ' ')}",
             f"{ratios[-1]:.2f}"]
        )  # fmt: skip
    header = ["Model", "Property", "States", "Relative error", "Relative gap", "Seconds", "Storm's", "Ratio"]
    return (
        f"{format_table(header, rows)}\n\nOver {len(ratios)} properties of {len(REFERENCES)} instances, the "
        f"geometric mean of the ratios is {statistics.geometric_mean(ratios):.1f}. "
        f"Storm is faster on {sum(x < 1 for x in ratios)}."
    )
