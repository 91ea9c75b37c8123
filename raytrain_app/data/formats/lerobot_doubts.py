"""Judges the columns that say what an episode's rows were for and when they were taken."""

from dataclasses import dataclass

import numpy as np

from raytrain_app.data.findings import Finding
from raytrain_app.data.formats.lerobot_meta import Episode

# Timestamps may count seconds, milliseconds, microseconds or nanoseconds.
_UNITS_PER_SECOND = np.array([1, 1e3, 1e6, 1e9])
# Times are on a grid if none is further from it than this fraction of its step.
_GRID_TOLERANCE = 0.1
# A wall clock stalls for a few periods now and then. Only a step of more than this many shows that rows are missing.
_MAX_STALL_PERIODS = 5
# A control loop seldom keeps its rate exactly, so the timestamps' rate may differ from `fps` by this factor.
_MAX_RATE_RATIO = 1.15
_MIN_ROWS_FOR_RATE = 5

_OTHER_INSTRUCTION = (
    "The instruction that a row's task_index has in the table of tasks is not one that its episode lists. The table's "
    "is used, as in LeRobot. Set `instructions` to `task_index` or `episode`, whichever is right."
)
_UNKNOWN_TASK = (
    "A row's task_index has no instruction in the table of tasks, so the row gets its episode's first instruction, if "
    "there is one. Repair the table, or accept that with `instructions: episode`."
)
_GAPS = (
    "Rows are missing within an episode, going by its frame_index or its timestamps. An action chunk that spans such "
    "a gap jumps in time. Split the episode there, or leave it out with `episodes`."
)
_OTHER_RATE = (
    "The timestamps do not run at the `fps` of meta/info.json, which is taken as the robot's rate. Correct `fps` if "
    "the timestamps are right."
)


@dataclass(frozen=True)
class Instructions:
    """Gives each row the code of its instruction, which is a position in the reader's `texts`."""

    code_by_text: dict[str, int]
    text_by_task_index: dict[int, str]
    # The source's key `instructions`.
    taken_from: str

    def codes(self, episode: Episode, task_indices: np.ndarray) -> tuple[np.ndarray, list[Finding]]:
        """Returns the codes of an episode's rows and the doubts about them. A row without a `task_index` has NaN."""
        codes = np.full(len(task_indices), self.code_by_text[episode.text], np.int32)
        findings: list[Finding] = []
        if self.taken_from == "episode":
            return codes, findings
        listed_texts = {_plain(task) for task in episode.tasks}
        for task_index in np.unique(task_indices[np.isfinite(task_indices)]).tolist():
            has_task = task_indices == task_index
            row_count = int(has_task.sum())
            text = self.text_by_task_index.get(task_index)
            if text:
                codes[has_task] = self.code_by_text[text]
                if listed_texts and _plain(text) not in listed_texts and self.taken_from == "auto":
                    example = f"episode {episode.number} ({text!r} against {episode.tasks[0]!r})"
                    findings.append(Finding(_OTHER_INSTRUCTION, row_count, example))
            elif self._is_instruction_lost(episode, task_index):
                findings.append(Finding(_UNKNOWN_TASK, row_count, f"episode {episode.number}"))
        if len(listed_texts) > 1 and np.isnan(task_indices).any():
            findings.append(Finding(_UNKNOWN_TASK, int(np.isnan(task_indices).sum()), f"episode {episode.number}"))
        return codes, findings

    def _is_instruction_lost(self, episode: Episode, task_index: float) -> bool:
        """Returns whether a row whose task has no text may end up with the wrong instruction, or without its own."""
        if len(episode.tasks) > 1:
            return True
        if task_index in self.text_by_task_index:
            return False
        # A dataset without any language still has the task_index 0.
        return bool(self.text_by_task_index) or (not episode.tasks and task_index != 0)


def _plain(text: str) -> str:
    return " ".join(text.casefold().split()).rstrip(".")


def in_seconds(timestamps: np.ndarray, expected_period: float) -> np.ndarray | None:
    """Returns an episode's timestamps in seconds, or None if they are missing, stand still or run backwards."""
    if not np.isfinite(timestamps).all():
        return None
    if len(timestamps) < 2:
        return timestamps
    steps = np.diff(timestamps)
    if steps.min() < 0 or np.median(steps) == 0:
        return None
    mismatches = np.abs(np.log(np.median(steps) / _UNITS_PER_SECOND / expected_period))
    return timestamps / _UNITS_PER_SECOND[mismatches.argmin()]


def is_on_grid(times: np.ndarray, period: float) -> bool:
    """Returns whether the times are whole periods apart, as computed ones are and those of a wall clock are not."""
    periods = np.diff(times) / period
    return bool((np.abs(periods - periods.round()) < _GRID_TOLERANCE).all())


def timing_findings(number: int, frames: np.ndarray, timestamps: np.ndarray, fps: float | None) -> list[Finding]:
    """Finds gaps in the rows of the episode with this number, and a rate that differs from the declared one."""
    if len(frames) < 3:
        return []
    findings = []
    frame_steps = np.diff(frames)
    follows_gap = frame_steps > frame_steps.min()
    seconds = in_seconds(timestamps, expected_period=1 / (fps or 1))
    if seconds is not None:
        steps = np.diff(seconds)
        period = float(np.median(steps))
        max_periods = 1.5 if is_on_grid(seconds, period) else _MAX_STALL_PERIODS
        follows_gap |= steps > max_periods * period
        if fps and len(frames) >= _MIN_ROWS_FOR_RATE and not 1 / _MAX_RATE_RATIO < period * fps < _MAX_RATE_RATIO:
            example = f"episode {number} ({1 / period:.3g} rows a second against {fps:g})"
            findings.append(Finding(_OTHER_RATE, len(frames), example))
    if follows_gap.any():
        example = f"episode {number} frame {frames[1:][follows_gap][0]}"
        findings.append(Finding(_GAPS, int(follows_gap.sum()), example))
    return findings
