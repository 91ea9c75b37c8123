"""Calls the user's code for one sample, and decides whether an exception is that sample's fault.

It is not if the network or the host has failed, and the call is then repeated. Nor is it if the code also fails on a
witness, which is a sample that it handled before training. Files that one node lacks would otherwise cost that node's
samples, and the result would depend on the number of workers.
"""

import sys
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeVar

from raytrain_app.core import read_errors
from raytrain_app.data.user_code.generators import Seeds, loaded_torch, seed_generators
from raytrain_app.data.user_code.transient import is_out_of_memory, is_transient
from raytrain_app.errors import JobError
from raytrain_app.utils.outage import retry_reading
from raytrain_app.utils.user_code import Frame, most_telling_frame

T = TypeVar("T")
# Before training, a wrong address is likelier than an outage, and the user is waiting.
START_UP_TIMEOUT_S = 30.0
# A sample that needs more memory than the host has would fail for ever.
_MAX_WAIT_FOR_MEMORY_S = 60.0
_WITNESS_ROUNDS = 3
_PACKAGE = f"{Path(__file__).parents[2]}/"
NOT_REPEATABLE = (
    "It draws from a generator of its own, or keeps state between calls. The run's result will depend on the number of "
    "workers and on any restart."
)


class Failure(NamedTuple):
    """An exception of the user's code, as text."""

    # This is the text for the batch's `error` tag.
    reason: str
    traceback: str

    @property
    def message(self) -> str:
        return read_errors.fatal_message(self.reason) or self.reason


class Witness(NamedTuple):
    """A call that succeeded before training."""

    function: Callable[[], object]
    seeds: Seeds


@dataclass(frozen=True)
class Caller:
    """Use it inside `borrowed_generators`."""

    # This names the code in messages, as in "data.transform".
    subject: str
    # An outage may last this long.
    timeout_s: float

    def call(
        self, function: Callable[[], T], seeds: Seeds, *, row_name: str, witnesses: Sequence[Witness] = ()
    ) -> T | Failure:
        """Returns a Failure only if the sample is to blame. Raises RunFailed if the fault lasts and is not its own."""
        outcome = self._call_through_outages(function, seeds, row_name)
        if not isinstance(outcome, Failure) or not witnesses:
            return outcome
        self._require_a_sound_witness(witnesses, row_name, outcome)
        # The fault may have passed just before the witness was called.
        return self._call_through_outages(function, seeds, row_name)

    def _require_a_sound_witness(self, witnesses: Sequence[Witness], row_name: str, failure: Failure) -> None:
        for witness in [*witnesses] * _WITNESS_ROUNDS:
            if not isinstance(self._call_through_outages(witness.function, witness.seeds, row_name), Failure):
                return
        raise read_errors.ReadFailed(
            f"{self.subject} fails on {row_name}, and now also on rows that it handled when the job started. No sample "
            f"is to blame. Check that every node has the files and the packages that it uses.\n{failure.traceback}"
        )

    def _call_through_outages(self, function: Callable[[], T], seeds: Seeds, row_name: str) -> T | Failure:
        began_at = time.monotonic()
        outer_error = sys.exception()

        def call_once() -> T | Failure:
            try:
                return _call_seeded(function, seeds)
            except (Exception, SystemExit) as error:
                failure = self._describe(error)
                if not is_transient(error, outer_error):
                    return failure
                has_waited = time.monotonic() - began_at >= min(self.timeout_s, _MAX_WAIT_FOR_MEMORY_S)
                if has_waited and is_out_of_memory(error, outer_error):
                    raise read_errors.ReadFailed(
                        f"Reading {row_name} keeps running out of memory. Give the node more, lower scaling.loaders, "
                        f"or repair that row.\n{failure.traceback}"
                    ) from None
                raise ConnectionError(failure.reason) from error

        return retry_reading(call_once, timeout_s=self.timeout_s, what=row_name)

    def _describe(self, error: BaseException) -> Failure:
        frames = traceback.extract_tb(error.__traceback__)
        frame = most_telling_frame([Frame(text=str(each.lineno), path=each.filename) for each in reversed(frames)])
        place = "" if frame.is_framework else f" in {Path(frame.path).name}, line {frame.text}"
        if not isinstance(error, JobError):
            reason = f"{self.subject} raised {type(error).__name__}{place}: {error}"
        elif place:
            # The user's code has asked to stop the run.
            reason = read_errors.fatal(str(error))
        else:
            # A reader has refused what that code returned.
            reason = str(error)
        return Failure(reason, _format_from_user_frame(error))


def _format_from_user_frame(error: BaseException) -> str:
    """Returns the traceback without the frames that only led to the user's code."""
    entry = error.__traceback__
    while entry is not None and entry.tb_frame.f_code.co_filename.startswith(_PACKAGE):
        entry = entry.tb_next
    return "".join(traceback.format_exception(type(error), error, entry)).rstrip()


def _call_seeded(function: Callable[[], T], seeds: Seeds) -> T:
    had_torch = loaded_torch() is not None
    seed_generators(seeds)
    try:
        result = function()
    except Exception:
        if had_torch or loaded_torch() is None:
            raise
    else:
        if had_torch or loaded_torch() is None:
            return result
    # The function itself has just imported torch, so it drew from a generator that was not seeded.
    loaded_torch().set_num_threads(1)
    return _call_seeded(function, seeds)
