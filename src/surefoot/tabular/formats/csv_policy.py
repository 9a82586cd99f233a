"""The CSV policy format: one row per state-action pair with nonzero probability."""

from pathlib import Path

import numpy as np

from surefoot.core.errors import BadInput
from surefoot.core.validation import SUM_TOLERANCE
from surefoot.tabular.base import TabularModel, TabularPolicy
from surefoot.tabular.formats.csv_columns import POLICY_COLUMNS, parse_csv_table
from surefoot.tabular.formats.csv_names import unescape_name
from surefoot.tabular.formats.spreadsheet_numbers import parse_numbers
from surefoot.tabular.formats.text_file import read_text
from surefoot.tabular.validation import resolve_indices


def read_policy(model: TabularModel, path: Path) -> TabularPolicy:
    """Read and validate a stationary policy. In terminal states it is uniform."""
    try:
        delimiter, line_numbers, columns = parse_csv_table(
            read_text(path), POLICY_COLUMNS, model.state_names or ()
        )
        if unsupported := {"step", "component"} & columns.keys():
            raise BadInput(f"The column {unsupported.pop()!r} shows that this is not a stationary policy.")
        probabilities = parse_numbers(
            columns["probability"],
            prefer_decimal_point=delimiter == ",",
            format_location=lambda row: f"Line {line_numbers[row]}",
            probability_cells=columns["probability"],
        )
        state_labels, action_labels = ([*map(unescape_name, columns[name])] for name in ("state", "action"))
        states = resolve_indices("state", state_labels, model.state_names, model.states)
        actions = resolve_indices("action", action_labels, model.action_names, model.actions)
        policy = np.zeros((model.states, model.actions))
        np.add.at(policy, (states, actions), probabilities)
        policy[model.terminal] = 1 / model.actions
        if len(invalid := np.flatnonzero(~(np.abs(policy.sum(axis=1) - 1) <= SUM_TOLERANCE))):
            state, total = model.get_state_name(invalid[0]), policy[invalid[0]].sum()
            raise BadInput(f"The probabilities of state {state} sum to {total:.8g}, not 1.")
        return model.validate_policy(policy)
    except (OSError, BadInput) as error:
        raise BadInput(f"{path}: {getattr(error, 'strerror', error)}") from None
