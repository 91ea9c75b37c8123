"""Prints for the user: a live progress bar on a terminal, plain lines elsewhere, and the same lines in log.txt.

Errors from writing are suppressed throughout, because a closed terminal or pipe must not end the run.
"""

import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any, TextIO

import rich.console
from rich.cells import cell_len
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from raytrain_app.core.selection import describe_choices
from raytrain_app.redaction import redact
from raytrain_app.telemetry.progress import Progress
from raytrain_app.telemetry.publisher import Message
from raytrain_app.telemetry.stats import Row, with_prefix

# Progress lines and throttled lines are printed at most this often.
_THROTTLE_S = 5.0


class Console:
    """Writes lines to a stream, and copies each with its time to the run's log file."""

    def __init__(self, stream: TextIO) -> None:
        # These are the texts that `warn_once` has printed, in order.
        self.warnings: list[str] = []
        self._log_file: TextIO | None = None
        self._unlogged_lines: list[str] = []
        self._bar: Live | None = None
        self._last_throttled_at = 0.0
        self._last_printed_step: int | None = None
        self.set_stream(stream)

    def set_stream(self, stream: TextIO) -> None:
        """Sends all further output to `stream`."""
        self.stop_bar()
        self.stream = stream
        self._rich = rich.console.Console(file=stream, soft_wrap=True)

    def set_log_file(self, log: TextIO | None) -> None:
        """Sets the log file. It also gets the lines that were printed while there was none."""
        self._log_file = log
        self._flush_log()

    def info(self, text: str, style: str = "") -> None:
        """Prints and logs a line. `style` is one of rich's styles, and applies only on a terminal."""
        text = _escape_unprintable(redact(text))
        with suppress(OSError, ValueError):
            if self._rich.is_terminal:
                self._rich.print(Text(text, style))
            else:
                encoding = self._rich.encoding
                encodable_text = text.encode(encoding, "backslashreplace").decode(encoding)
                print(encodable_text, file=self.stream, flush=True)
        self.log(text)

    def info_throttled(self, text: str) -> None:
        """Prints a line, unless a throttled line or a progress line was printed in the last few seconds."""
        if self._throttle_has_expired():
            self._last_throttled_at = time.monotonic()
            self.info(text)

    def warn(self, text: str) -> None:
        """Prints a warning as one line, so that a search for `warning:` finds all of it."""
        self.info(f"warning: {as_one_line(text)}", style="yellow")

    def warn_once(self, text: str) -> None:
        """Prints a warning, unless this method has already printed the same one."""
        text = redact(text)
        if text not in self.warnings:
            self.warnings.append(text)
            self.warn(text)

    def show_messages(self, messages: Iterable[Message]) -> None:
        """Prints what a publisher has queued."""
        for message in messages:
            if message.is_shown_once:
                self.warn_once(message.text)
            elif message.is_warning:
                self.warn(message.text)
            else:
                self.info(message.text)

    def log(self, text: str) -> None:
        """Writes a line to the log file without printing it."""
        self._unlogged_lines.append(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {text}\n")
        self._flush_log()

    def print_table(self, rows: Sequence[Sequence[str]]) -> None:
        """Prints aligned columns. The first row holds the headings, and nothing is printed if it is the only one."""
        if len(rows) < 2:
            return
        widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
        self.info(_align_row(rows[0], widths), style="bold")
        for row in rows[1:]:
            self.info(_align_row(row, widths))

    def show_progress(self, latest: Row, steps: int) -> None:
        """Shows how far training is. `latest` has the last value of every metric, and `steps` is the run's length."""
        if "train/steps_per_sec" not in latest:
            return
        step = int(latest["global_step"])
        steps_per_sec = latest["train/steps_per_sec"]
        loss = format_number(latest.get("train/loss"))
        time_left = timedelta(seconds=int((steps - step) / steps_per_sec))
        text = f"step {step:,}/{steps:,}  loss {loss}  {steps_per_sec:.1f} steps/s  {time_left} left"

        if step != self._last_printed_step and (self._throttle_has_expired() or step == steps):
            self._last_throttled_at = time.monotonic()
            self._last_printed_step = step
            if self._rich.is_terminal:
                self.log(text)  # The bar already shows this text.
            else:
                self.info(text)
        if self._rich.is_terminal:
            self._update_bar(step, steps, text)

    def stop_bar(self) -> None:
        """Removes the progress bar from the terminal, if there is one."""
        bar = self._bar
        self._bar = None
        if bar:
            with suppress(OSError):
                bar.stop()

    def print_summary(self, progress: Progress, summary: Mapping[str, Any]) -> None:
        """Prints the table of embodiments and the line of totals with which a run ends."""
        self.stop_bar()
        self.print_table(_embodiment_table(progress))
        for sentence in describe_choices(summary):
            self.info(sentence)
        totals = [
            f"updates {summary['updates']:,}",
            f"samples dropped {summary['samples_dropped']:,}",
            f"steps skipped {summary['steps_skipped']:,}",
            f"restarts {summary['restarts']:,}",
        ]
        if summary.get("rollbacks"):
            totals.append(f"rollbacks {summary['rollbacks']:,}")
        if summary["goodput"] is not None:
            totals.append(f"goodput {summary['goodput']:.0%}")
        self.info(f"{summary['status'].capitalize()} at step {summary['steps']:,}: {', '.join(totals)}.", style="bold")

    def print_warning_count(self, count: int) -> None:
        """Reminds the user of warnings, which have scrolled out of sight by the end of a run."""
        if count:
            noun = "warning" if count == 1 else "warnings"
            self.info(f"This run has {count:,} {noun}. See the top of its report.", style="yellow")

    def _throttle_has_expired(self) -> bool:
        return time.monotonic() - self._last_throttled_at >= _THROTTLE_S

    def _flush_log(self) -> None:
        if self._log_file:
            with suppress(OSError):
                self._log_file.writelines(self._unlogged_lines)
                self._log_file.flush()
            self._unlogged_lines.clear()

    def _update_bar(self, step: int, steps: int, text: str) -> None:
        grid = Table.grid(padding=(0, 1))
        grid.add_row(ProgressBar(total=steps, completed=step, width=20), Text(text))
        with suppress(OSError):
            if self._bar is None:
                self._bar = Live(
                    console=self._rich, transient=True, redirect_stdout=False, redirect_stderr=False, auto_refresh=False
                )
                self._bar.start()
            self._bar.update(grid, refresh=True)


def format_number(value: float | None) -> str:
    """Returns four significant digits, or a dash for a missing value."""
    return "-" if value is None else f"{value:.4g}"


def as_one_line(text: str) -> str:
    """Joins the lines of a text with spaces, and escapes its other control characters."""
    lines = [line.strip() for line in text.split("\n")]
    return _escape_unprintable(" ".join(line for line in lines if line))


def _embodiment_table(progress: Progress) -> list[list[str]]:
    latest = progress.latest
    percentages = with_prefix("train_stats_embodiment/", latest)
    validation_losses = with_prefix("val_stats_loss/", latest)
    rows = [["embodiment", "share", "train loss", "first val loss", "last val loss", "dropped"]]
    for embodiment in percentages | validation_losses:
        samples_dropped = latest.get(f"guard_dropped_embodiment/{embodiment}", 0)
        row = [
            embodiment,
            f"{percentages.get(embodiment, 0):.1f}%",
            format_number(latest.get(f"train_stats_loss/{embodiment}")),
            format_number(progress.first_validation.get(embodiment)),
            format_number(validation_losses.get(embodiment)),
            f"{samples_dropped:,}",
        ]
        rows.append(row)
    return rows


def _align_row(row: Sequence[str], widths: Sequence[int]) -> str:
    """Aligns the first cell to the left and the others to the right."""
    cells = []
    for column, (cell, width) in enumerate(zip(row, widths, strict=True)):
        # `str.ljust` would misalign characters that take two columns of the terminal.
        padding = " " * (width - cell_len(cell))
        cells.append(cell + padding if column == 0 else padding + cell)
    return "  ".join(cells)


def _escape_unprintable(text: str) -> str:
    """Escapes control characters, because names come from datasets and must not send commands to the terminal."""
    return "".join(char if char.isprintable() or char == "\n" else repr(char)[1:-1] for char in text)
