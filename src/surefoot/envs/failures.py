"""Which errors of a simulator are failures of one episode, and when there are too many of them."""

import logging
import signal

from surefoot.core.errors import BadInput, RunFailed
from surefoot.envs.reward_cost import add_error_context
from surefoot.envs.watchdog import StepTimeout

# What a call to a simulator can raise. `FailureTracker.record` raises again those that end a run.
SIMULATOR_ERRORS = (Exception, StepTimeout, SystemExit)
MAX_CONSECUTIVE_FAILURES = 10
# A continuing task completes no episode, so a run of this many steps counts as progress too.
MIN_PROGRESS_STEPS = 1000

logger = logging.getLogger(__name__)


class FailureTracker:
    """Counts each copy's consecutive failures. With `quiet`, none is logged."""

    def __init__(self, copy_count: int, quiet: bool = False) -> None:
        self.counts = [0] * copy_count  # the caller zeroes an entry when that copy completes an episode
        self._last_steps = [0] * copy_count
        self._has_logged = quiet

    def record(self, index: int, error: BaseException, location: str, elapsed: int) -> None:
        """Count a failure of copy `index` at step `elapsed` of an episode, or raise if the run must end."""
        if isinstance(error, SystemExit):
            if error.code == 128 + signal.SIGTERM:  # from a signal handler, not from the simulator
                raise error
            raise RunFailed(f"{location}: called sys.exit({error.code!r}).") from error
        if isinstance(error, BadInput):
            raise add_error_context(error, location) from error
        made_progress = elapsed >= MIN_PROGRESS_STEPS and elapsed != self._last_steps[index]
        self.counts[index] = 1 if made_progress else self.counts[index] + 1
        self._last_steps[index] = elapsed
        if self.counts[index] >= MAX_CONSECUTIVE_FAILURES:
            message = f"{add_error_context(error, location)}. It failed {self.counts[index]} times in a row."
            raise RepeatedFailure(message) from error
        if not self._has_logged:
            self._has_logged = True
            logger.warning(
                "%s. The simulator is restarted, and a failed episode counts as the worst case.",
                add_error_context(error, location),
            )


class RepeatedFailure(RunFailed):
    """One copy of a simulator failed `MAX_CONSECUTIVE_FAILURES` times without completing an episode."""
