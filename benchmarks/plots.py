"""The style of the docs' figures."""

import matplotlib.pyplot as plt

from benchmarks.harness import IMAGES

plt.rcParams.update(
    {"svg.fonttype": "none", "svg.hashsalt": "surefoot", "axes.spines.top": False, "axes.spines.right": False}
)


def create_panels(rows, columns, height):
    return plt.subplots(rows, columns, figsize=(4.5 * columns, height), layout="constrained", sharex="col")


def save_figure(figure, name):
    figure.savefig(IMAGES / f"{name}.svg", metadata={"Date": None, "Creator": None})
