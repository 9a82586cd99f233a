"""A run's metrics as TensorBoard scalars."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from surefoot.core.errors import BadInput

if TYPE_CHECKING:
    from tensorboardX import SummaryWriter


def import_summary_writer() -> type[SummaryWriter]:
    try:
        from tensorboardX import SummaryWriter
    except ImportError:
        raise BadInput('tensorboard=True needs tensorboardX: pip install "surefoot[tensorboard]"') from None
    return SummaryWriter


class TensorBoardWriter:
    def __init__(self, directory: Path, step_count: int) -> None:
        """Existing events after `step_count` are purged, as those updates will be repeated."""
        self._writer = import_summary_writer()(
            str(directory), purge_step=step_count + 1 if step_count else None, flush_secs=10
        )
        self.close = self._writer.close

    def log_update(self, metrics: dict[str, Any]) -> None:
        for key, value in metrics.items():
            for name, number in value.items() if isinstance(value, dict) else [(None, value)]:
                if isinstance(number, int | float) and key != "steps":
                    self._writer.add_scalar(
                        key if name is None else f"{key}/{name}", number, metrics["steps"]
                    )
