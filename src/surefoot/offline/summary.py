"""Statistics of a `Dataset`, by which a user checks that a file was read as intended."""

from typing import Any

import numpy as np

from surefoot.offline.dataset import Dataset


def summarize_dataset(data: Dataset) -> dict[str, Any]:
    """Return JSON values. The return and the costs are means per episode, and the others means per step."""
    lengths, count = np.diff(data.offsets), data.episode_count
    return {
        "episodes": count,
        "steps": len(data),
        "episode_lengths": [int(lengths.min()), int(lengths.max())],
        "observation_space": str(data.observation_space),
        "action_space": str(data.action_space),
        "observation_means": data.observations.mean(axis=0, dtype=float).tolist(),
        "action_means": data.actions.mean(axis=0, dtype=float).tolist(),
        "return": float(data.rewards.sum(dtype=float)) / count,
        "costs": {name: float(values.sum(dtype=float)) / count for name, values in data.costs.items()},
        "mean_probability": None
        if data.probabilities is None
        else float(data.probabilities.mean(dtype=float)),
        "labels": data.labels,
    }


def format_summary(summary: dict[str, Any]) -> list[str]:
    """Return the lines of text for the result of `summarize_dataset`, with an optional "path"."""
    lines = [
        "{:,} episodes of {:,} to {:,} steps; {:,} steps in all".format(
            summary["episodes"], *summary["episode_lengths"], summary["steps"]
        )
    ]
    for role in ("observation", "action"):
        means = ", ".join(f"{mean:.6g}" for mean in summary[f"{role}_means"])
        lines.append(f"  {role}s: {summary[f'{role}_space']}; means {means}")
    lines += [
        f"  {name} per episode: {x:.6g}"
        for name, x in [("return", summary["return"]), *summary["costs"].items()]
    ]
    probability = summary["mean_probability"]
    lines.append("  no probabilities" if probability is None else f"  probabilities: mean {probability:.6g}")
    lines += [
        f"  labels of {name}, from 0: {', '.join(labels)}" for name, labels in summary["labels"].items()
    ]
    return lines + ([f"Saved in {summary['path']}"] if summary.get("path") else [])
