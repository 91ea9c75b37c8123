"""Gathers what is wrong with a table or a folder of images, and shows a readable amount of it."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from raytrain_app.core.batch import Arrays
from raytrain_app.data.findings import Finding, FindingCollector, with_findings
from raytrain_app.telemetry.console import Console

# This many faults of each kind are shown. The others are only counted.
_MAX_SHOWN = 50


class FaultList:
    """Holds the faults by kind, and the findings that a job would only warn of. Its length counts the fatal faults."""

    def __init__(self) -> None:
        self._shown: dict[str, list[str]] = defaultdict(list)
        self._totals: Counter[str] = Counter()
        self._fatal_count = 0
        self._collector = FindingCollector()

    def __len__(self) -> int:
        return self._fatal_count

    def __str__(self) -> str:
        return "\n".join(self._lines())

    def add(self, kind: str, text: str, is_fatal: bool = True) -> None:
        """`kind` is a plural noun, such as "files" or "rows of x"."""
        if text in self._shown[kind]:
            return
        self._totals[kind] += 1
        self._fatal_count += is_fatal
        if len(self._shown[kind]) < _MAX_SHOWN:
            self._shown[kind].append(text)

    def add_all(self, kind: str, texts: Iterable[str]) -> None:
        for text in texts:
            self.add(kind, text)

    def add_findings(self, findings: Iterable[Finding]) -> None:
        self.add_block_findings(with_findings({}, findings))

    def add_block_findings(self, block: Arrays) -> None:
        list(self._collector.strip([block]))

    def show(self, console: Console) -> None:
        doubts = [finding.to_note().text for finding in self._collector.findings if not finding.is_correction]
        for line in [*self._lines(), *doubts]:
            console.warn(line)

    def _lines(self) -> list[str]:
        lines = []
        for kind, texts in self._shown.items():
            lines += self.capped(texts, total=self._totals[kind], noun=f"faults in {kind}")
        return lines

    @staticmethod
    def capped(lines: list[str], total: int, noun: str) -> list[str]:
        """Returns the first lines, and one that gives the total if some are left out."""
        if total <= _MAX_SHOWN:
            return lines
        return [*lines[:_MAX_SHOWN], f"These are the first {_MAX_SHOWN} of {total:,} {noun}."]
