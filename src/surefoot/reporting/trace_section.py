"""The section that plots a typical and the worst episode of an evaluation."""

import numpy as np

from surefoot.core.episode_trace import EpisodeTrace
from surefoot.evaluation.certificate import Certificate
from surefoot.reporting.charts import GRAY_COLOR_INDEX, Chart, Series
from surefoot.reporting.formatting import format_number
from surefoot.reporting.html import Section
from surefoot.reporting.labels import Labels

_TYPICAL_COLOR_INDEX, _WORST_COLOR_INDEX = 0, 1


def build_trace_section(
    certificate: Certificate, baseline: Certificate | None, labels: Labels, baseline_name: str = "Baseline"
) -> Section:
    """Plot each signal against the step. Of several scenarios, show the one nearest to violating a limit."""
    title, scope = "A typical and the worst episode", ""
    if certificate.scenarios:
        scenario = _select_scenario(certificate)
        certificate, baseline = certificate.scenarios[scenario], baseline and baseline.scenarios.get(scenario)
        scope = f" in the scenario {scenario!r}"
    if not (traces := certificate.traces):
        return Section(title)
    episodes = [
        ("worst", traces.worst, _WORST_COLOR_INDEX),
        ("typical", traces.typical, _TYPICAL_COLOR_INDEX),
    ]
    if baseline and baseline.traces:
        episodes.insert(0, (f"{baseline_name.lower()}, typical", baseline.traces.typical, GRAY_COLOR_INDEX))
    series: dict[tuple[str, str], list[Series]] = {(x.role, x.name): [] for x in traces.typical.signals}
    for label, episode, color_index in episodes:
        for signal in episode.signals:
            series.get((signal.role, signal.name), []).append(
                Series(np.asarray(signal.steps), signal.values, label=label, color_index=color_index)
            )
    charts = [
        Chart(labels[name] + ("" if name.startswith(role) else f" ({role})"), "step", lines)
        for (role, name), lines in series.items()
    ]
    criterion = f"the lowest {labels['return']}"
    if traces.worst_limit:
        extreme = "lowest" if certificate.costs[traces.worst_limit].at_least else "highest"
        criterion = f"the {extreme} {labels[traces.worst_limit]} and, among equals, {criterion}"
    text = (
        f"Of {traces.episode_count:,} {'resets' if certificate.resets else 'episodes'}{scope} that were run, "
        f"the typical one ({_describe_episode(traces.typical)}) is near the median {labels['return']}. "
        f"The worst ({_describe_episode(traces.worst)}) has {criterion}."
    )
    return Section(title, text, charts=charts, is_compact=True)


def _select_scenario(certificate: Certificate) -> str:
    def get_severity(name: str) -> tuple[float, float]:
        part = certificate.scenarios[name]
        violations = (
            x.constraint.compute_violation(x.mean) / (x.constraint.scale or 1) for x in part.costs.values()
        )
        return max(violations, default=0.0), -part.return_.mean

    return max(certificate.scenarios, key=get_severity)


def _describe_episode(episode: EpisodeTrace) -> str:
    return f"{format_number(episode.total_reward)} in {episode.length:,} step{'s' * (episode.length != 1)}"
