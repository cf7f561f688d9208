"""The one retry policy of every remote store."""

import errno
import logging
import random
import time
from collections.abc import Callable
from enum import Enum
from typing import TypeVar

from tenacity import RetryCallState, Retrying, retry_if_exception_type

from ckptmgr.config import CheckpointConfig
from ckptmgr_aio.cancel import POLL_SECONDS, is_cancelled

logger = logging.getLogger(__name__)

T = TypeVar("T")

_FIRST_PAUSE = 0.1
_LONGEST_PAUSE = 20.0
# Credentials that have never worked are not worth waiting for.
_TRIES_WITH_UNPROVEN_CREDENTIALS = 3
# Not the global generator, whose state is the trainer's, and the same on every seeded rank.
_jitter = random.SystemRandom()


class FailureKind(Enum):
    """What went wrong, with its errno and what the user can do."""

    TRANSIENT = errno.EIO, "Check the network and the store, or raise retry_deadline"
    STALLED = errno.ETIMEDOUT, "Check the network and the store, or raise request_timeout"
    EXPIRED = errno.EACCES, "Renew the credentials"
    DENIED = errno.EACCES, "Check the credentials, and their permissions for this path"
    NO_BUCKET = errno.ENXIO, "Check the bucket's name, or create it; ckptmgr never creates one"
    ABSENT = errno.ENOENT, "Check whether another program deletes there"
    EXISTS = errno.EEXIST, "Check whether another program writes there"
    UNSUPPORTED = errno.ENOTSUP, "Check that the server speaks this protocol in full"
    FATAL = errno.EIO, "Check the URL and storage_options"

    def __init__(self, code: int, advice: str) -> None:
        self.errno = code
        self.advice = advice


#: The failures after which another try may succeed.
MAY_PASS = (FailureKind.TRANSIENT, FailureKind.STALLED, FailureKind.EXPIRED)


class Failure(Exception):
    """A driver's error, put in common terms."""

    def __init__(self, kind: FailureKind, cause: str, code: int | None = None) -> None:
        super().__init__(cause)
        self.kind = kind
        self.cause = cause
        self.errno = code or kind.errno


def kind_of_status(status: int) -> FailureKind:
    if status in (408, 429, 499) or (status >= 500 and status not in (501, 505, 507)):
        return FailureKind.TRANSIENT
    return {
        401: FailureKind.DENIED,
        403: FailureKind.DENIED,
        404: FailureKind.ABSENT,
        412: FailureKind.EXISTS,
        501: FailureKind.UNSUPPORTED,
    }.get(status, FailureKind.FATAL)


class Retries:
    """The tries of one request.

    The deadline runs from the first failure, so a long transfer that breaks is still tried again.
    """

    def __init__(
        self,
        what: str,
        config: CheckpointConfig,
        proven: bool,
        report: Callable[[str], None] | None = None,
    ) -> None:
        self._what = what
        self._config = config
        self._proven = proven
        self._report = report
        self._deadline: float | None = None
        self.failures: list[FailureKind] = []

    def run(self, attempt: Callable[[float], T]) -> T:
        """Call `attempt(timeout)` until it returns, or raises a Failure that is final."""
        retrying = Retrying(
            retry=retry_if_exception_type(Failure),
            after=self._count,
            stop=self._is_final,
            wait=self._pause,
            before_sleep=self._log,
            sleep=_sleep,
            reraise=True,
        )
        return retrying(lambda: attempt(self._timeout()))

    def _timeout(self) -> float:
        """Doubled by each stall, since slow work that shows no progress must end some time."""
        base = self._config.request_timeout
        grown = base * 2.0 ** min(self.failures.count(FailureKind.STALLED), 16)
        return max(base, min(grown, self._time_left()))

    def _time_left(self) -> float:
        if self._deadline is None:
            return self._config.retry_deadline
        return max(0.0, self._deadline - time.monotonic())

    def _count(self, state: RetryCallState) -> None:
        self.failures.append(_failure(state).kind)
        if self._deadline is None:
            self._deadline = time.monotonic() + self._config.retry_deadline

    def _is_final(self, state: RetryCallState) -> bool:
        if self.failures[-1] not in MAY_PASS or not self._time_left() or is_cancelled():
            return True
        expired = self.failures.count(FailureKind.EXPIRED)
        return not self._proven and expired >= _TRIES_WITH_UNPROVEN_CREDENTIALS

    def _pause(self, state: RetryCallState) -> float:
        ceiling = min(_FIRST_PAUSE * 2.0 ** min(state.attempt_number - 1, 16), _LONGEST_PAUSE)
        return min(_jitter.uniform(ceiling / 4, ceiling), self._time_left())

    def _log(self, state: RetryCallState) -> None:
        pause = state.next_action.sleep if state.next_action else 0.0
        message = (
            f"Try {state.attempt_number} to {self._what} failed: {_failure(state).cause}. "
            f"Trying again in {pause:.1f} s"
        )
        logger.warning("%s", message)
        if self._report is not None:
            self._report(message)


def _sleep(seconds: float) -> None:
    end = time.monotonic() + seconds
    while (left := end - time.monotonic()) > 0 and not is_cancelled():
        time.sleep(min(left, POLL_SECONDS))


def _failure(state: RetryCallState) -> Failure:
    error = state.outcome.exception() if state.outcome else None
    return error if isinstance(error, Failure) else Failure(FailureKind.FATAL, repr(error))
