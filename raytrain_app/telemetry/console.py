"""What a person sees: a live bar on a terminal, plain lines elsewhere, and the same lines in log.txt."""

import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any, TextIO

import rich.console
from rich.cells import cell_len
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from raytrain_app.telemetry.progress import Progress
from raytrain_app.telemetry.stats import Row, with_prefix

_LINE_EVERY_S = 5.0


class Console:
    def __init__(self, stream: TextIO) -> None:
        self._log: TextIO | None = None
        self._unlogged: list[str] = []
        self._live: Live | None = None
        self._line_at = 0.0
        self._line_step: float | None = None
        self.move_to(stream)

    def move_to(self, stream: TextIO) -> None:
        self.stop_bar()
        self.stream = stream
        self._rich = rich.console.Console(file=stream, soft_wrap=True)

    def log_to(self, log: TextIO | None) -> None:
        """The log gets what was said before it was open, too."""
        self._log = log
        self._write_log()

    def info(self, text: str, style: str = "") -> None:
        text = _printable(text)
        with suppress(OSError, ValueError):  # a closed terminal or pipe must not end the run
            if self._rich.is_terminal:
                self._rich.print(Text(text, style))
            else:
                encoding = self._rich.encoding
                print(text.encode(encoding, "backslashreplace").decode(encoding), file=self.stream, flush=True)
        self.log(text)

    def info_throttled(self, text: str) -> None:
        if time.monotonic() - self._line_at >= _LINE_EVERY_S:
            self._line_at = time.monotonic()
            self.info(text)

    def table(self, rows: Sequence[Sequence[str]]) -> None:
        """The first row is the heading, and is not shown alone."""
        widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
        for position, row in enumerate(rows if rows[1:] else ()):
            cells = [" " * (width - cell_len(cell)) + cell for cell, width in zip(row[1:], widths[1:], strict=True)]
            self.info("  ".join([row[0] + " " * (widths[0] - cell_len(row[0])), *cells]), "" if position else "bold")

    def warn(self, text: str) -> None:
        self.info(f"warning: {text}", "yellow")

    def log(self, text: str) -> None:
        self._unlogged.append(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {text}\n")
        self._write_log()

    def _write_log(self) -> None:
        if self._log:
            with suppress(OSError):
                self._log.writelines(self._unlogged)
                self._log.flush()
            self._unlogged.clear()

    def progress(self, latest: Row, steps: int) -> None:
        if "train/steps_per_sec" not in latest:
            return
        step, speed = int(latest["global_step"]), latest["train/steps_per_sec"]
        loss, left = number(latest.get("train/loss")), timedelta(seconds=int((steps - step) / speed))
        text = f"step {step:,}/{steps:,}  loss {loss}  {speed:.1f} steps/s  {left} left"
        due = step != self._line_step and (time.monotonic() - self._line_at >= _LINE_EVERY_S or step == steps)
        if due:
            self._line_at, self._line_step = time.monotonic(), step
            (self.log if self._rich.is_terminal else self.info)(text)
        if self._rich.is_terminal:
            grid = Table.grid(padding=(0, 1))
            grid.add_row(ProgressBar(steps, step, width=20), Text(text))
            with suppress(OSError):
                if self._live is None:
                    options = {"redirect_stdout": False, "redirect_stderr": False, "auto_refresh": False}
                    self._live = Live(console=self._rich, transient=True, **options)  # type: ignore[arg-type]
                    self._live.start()
                self._live.update(grid, refresh=True)

    def stop_bar(self) -> None:
        live, self._live = self._live, None
        if live:
            with suppress(OSError):
                live.stop()

    def print_summary(self, progress: Progress, summary: Mapping[str, Any]) -> None:
        self.stop_bar()
        latest = progress.latest
        shares, validation = with_prefix("train_stats_embodiment/", latest), with_prefix("val_stats_loss/", latest)
        rows = [["embodiment", "share", "train loss", "first val loss", "last val loss", "dropped"]]
        for name in shares | validation:
            losses = (latest.get(f"train_stats_loss/{name}"), progress.first_validation.get(name), validation.get(name))
            dropped = latest.get(f"guard_dropped_embodiment/{name}", 0)
            rows.append([name, f"{shares.get(name, 0):.1f}%", *map(number, losses), f"{dropped:,}"])
        self.table(rows)
        counts = [("updates", "updates"), ("samples dropped", "samples_dropped"), ("steps skipped", "steps_skipped")]
        facts = ", ".join(f"{label} {summary[key]:,}" for label, key in [*counts, ("restarts", "restarts")])
        goodput = f", goodput {summary['goodput']:.0%}" if summary["goodput"] is not None else ""
        self.info(f"{summary['status'].capitalize()} at step {summary['steps']:,}: {facts}{goodput}.", "bold")


def number(value: float | None) -> str:
    return "-" if value is None else f"{value:.4g}"


def _printable(text: str) -> str:
    """Names come from datasets, and must not steer the terminal."""
    return "".join(each if each.isprintable() or each == "\n" else repr(each)[1:-1] for each in text)
