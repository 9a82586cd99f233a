"""Each lower bound and the actual change, for mixtures of the uniform and the optimal policy."""

import numpy as np

import surefoot as sf
from benchmarks import plots

DISCOUNTS, ALPHAS = (0.2, 0.9), np.linspace(0, 1, 101)


def compute_curves(discount):
    rng, old = np.random.default_rng(0), np.full((20, 3), 1 / 3)
    model = sf.FiniteCMDP(rng.dirichlet(np.full(20, 0.1), (20, 3)), rng.random((20, 3)), discount=discount)
    new = sf.solve(model).policy
    mixture_bounds = [sf.bounds.mixture_bound(model, old, new, alpha) for alpha in ALPHAS]
    bounds = {"CPO, total variation": sf.bounds.total_variation_bound, "CPO, KL": sf.bounds.kl_bound}
    return {
        "true change": [change.actual for change in mixture_bounds],
        "Theorem 4.1": [change.lower for change in mixture_bounds],
        **{
            label: [bound(model, old, old + alpha * (new - old)).lower for alpha in ALPHAS]
            for label, bound in bounds.items()
        },
    }


def figures(bench):
    figure, panels = plots.create_panels(1, 2, 3.4)
    for panel, discount in zip(panels, DISCOUNTS, strict=True):
        curves = bench.alone(compute_curves, discount)
        for label, curve in curves.items():
            panel.plot(ALPHAS, curve, label=label, color="black" if label == "true change" else None)
        max_change = curves["true change"][-1]
        panel.axhline(0, color="grey", linewidth=0.5)
        panel.set(title=f"discount {discount}", xlabel="α", ylim=(-0.6 * max_change, 1.05 * max_change))
    panels[0].set_ylabel("change in value")
    panels[0].legend(frameon=False)
    plots.save_figure(figure, "bounds")
    return "The plot is on [the page of bounds](bounds.md)."
