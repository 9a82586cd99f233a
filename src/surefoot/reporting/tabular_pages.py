"""The report page of a finite model's solution, and the section that shows a table of probabilities."""

import itertools
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Float

from surefoot.core.errors import BadInput
from surefoot.reporting.formatting import format_number
from surefoot.reporting.html import Cell, Section, render_page
from surefoot.reporting.labels import Labels

if TYPE_CHECKING:
    from surefoot.tabular.base import PolicyArray
    from surefoot.tabular.model import FiniteCMDP
    from surefoot.tabular.solvers.solve import Solution

MAX_TABLE_STATES, MAX_TABLE_ACTIONS, MAX_GRID_CELLS = 300, 12, 10_000
# Smaller probabilities are omitted from a list of actions, and from a table's cell.
MIN_LISTED_PROBABILITY, MIN_CELL_PROBABILITY = 0.005, 5e-4


def render_solution_page(
    solution: Solution,
    model: FiniteCMDP | None,
    columns: int | None,
    title: str | None = None,
    labels: Mapping[str, str] | None = None,
) -> str:
    labels = Labels(labels or {})
    value_name = labels.get("return", "value")
    costs = [[labels[name], f"{cost:.7g}"] for name, cost in solution.costs.items()]
    prices = [
        [
            labels[name],
            "≥ " * (name in solution.at_least) + format_number(solution.limits[name]),
            format_number(multiplier),
        ]
        for name, multiplier in solution.multipliers.items()
    ]
    text = "The value gained for each unit by which a limit is eased. It is 0 where the limit does not bind."
    qualifier = " within the limits" if prices else ""
    return render_page(
        title=title or format_title("Solution", model),
        headline=f"The best {value_name}{qualifier} is {solution.value:.7g}",
        verdict="met",
        summary=[f"No policy{qualifier} is better by more than {solution.gap:.1g}."],
        sections=[
            Section("Costs", header=["Cost", "Of this policy"], rows=costs),
            Section("What each limit costs", text, header=["Limit", "Value", "Price"], rows=prices),
            *_build_solution_sections(solution, model, columns),
        ],
    )


def format_title(title: str, model: FiniteCMDP | None) -> str:
    if model is None:
        return title
    return f"{title}: {model.states:,} states, {model.actions:,} actions, {model.criterion}"


def _build_solution_sections(
    solution: Solution, model: FiniteCMDP | None, columns: int | None
) -> list[Section]:
    from surefoot.tabular.base import PolicyMixture

    if not isinstance(policy := solution.policy, PolicyMixture):
        return [build_policy_section(policy, model, columns, solution.state_values)]
    return [
        build_policy_section(
            x, model, columns, None, f"Policy drawn at the start with probability {weight:.4g}"
        )
        for weight, x in zip(policy.weights, policy.policies, strict=True)
    ]


def build_policy_section(
    policy: PolicyArray,
    model: FiniteCMDP | None,
    columns: int | None,
    state_values: Float[np.ndarray, " S"] | None,
    title: str = "Policy",
) -> Section:
    """Show one row for each state or, with `columns`, a grid of the states in row-major order."""
    text, policy = ("At the first step. ", policy[0]) if policy.ndim == 3 else ("", policy)
    if model and policy.shape != (model.states, model.actions):
        raise BadInput(
            f"model= is not the model that this result is of: it has (states, actions) = "
            f"{(model.states, model.actions)}, and the policy has {policy.shape}."
        )
    state_count, action_count = policy.shape
    get_state_name, get_action_name = (model.get_state_name, model.get_action_name) if model else (str, str)
    is_terminal = model.terminal if model else np.zeros(state_count, bool)

    def format_actions(state: int) -> str:
        if is_terminal[state]:
            return ""
        actions = (policy[state] >= MIN_LISTED_PROBABILITY).nonzero()[0]
        if len(actions) == 1:
            return get_action_name(actions[0])
        return ", ".join(
            f"{get_action_name(x)} ({policy[state, x]:.2f})" for x in actions[:MAX_TABLE_ACTIONS]
        )

    if columns and state_count <= MAX_GRID_CELLS:
        values = (
            np.zeros(state_count) if state_values is None else np.nan_to_num(state_values, posinf=0, neginf=0)
        )
        shades = (values - values.min()) / (np.ptp(values) or 1)
        cells = [Cell(format_actions(state) or "end", shade=shades[state]) for state in range(state_count)]
        text += "Each state's action." + ("" if state_values is None else " The shade is its value.")
        return Section(title, text, rows=list(itertools.batched(cells, columns, strict=False)))
    has_action_columns = action_count <= MAX_TABLE_ACTIONS
    header = ["State", *(map(get_action_name, range(action_count)) if has_action_columns else ["Actions"])]
    if state_values is not None:
        header.append("Value")
    states, rows = np.flatnonzero(~is_terminal).tolist(), []
    for state in states[:MAX_TABLE_STATES]:
        row: list[str | Cell] = [get_state_name(state)]
        if has_action_columns:
            row += [
                Cell(f"{p:.3g}" if p >= MIN_CELL_PROBABILITY else "", shade=p) for p in policy[state].tolist()
            ]
        else:
            row.append(format_actions(state))
        if state_values is not None:
            row.append(format_number(state_values[state]))
        rows.append(row)
    text += "The probability of each action."
    if len(states) > MAX_TABLE_STATES:
        text += f" The first {MAX_TABLE_STATES} states are shown."
    return Section(title, text, header=header, rows=rows)
