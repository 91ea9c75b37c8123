"""Carries what a read task noticed in its rows to the driver, and sums it over all the blocks of a source.

Findings travel in a column of the block, because a read task can return only arrays. That column is taken out before
the block is stored, so a finding never changes a store's checksum.
"""

import json
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, replace

import numpy as np

from raytrain_app.core.batch import Arrays
from raytrain_app.core.notes import Note

_COLUMN = "#findings"


@dataclass(frozen=True)
class Finding:
    """A note about some of a source's rows. Findings with the same text are added up."""

    text: str
    # This many rows are affected. It is 0 for a finding about the whole source, such as one about a column.
    rows: int = 0
    # This names the first affected row.
    example: str = ""
    is_correction: bool = False

    def to_note(self) -> Note:
        text = self.text
        if self.rows:
            count = "1 row" if self.rows == 1 else f"{self.rows:,} rows"
            example = f", starting with {self.example}" if self.example else ""
            text = f"{text} This affects {count}{example}."
        return Note(text, is_correction=self.is_correction)


def with_findings(block: Arrays, findings: Iterable[Finding]) -> Arrays:
    """Returns the block with the findings added to any that it has. The block may have no rows."""
    all_findings = [*_findings_in(block), *findings]
    if not all_findings:
        return block
    row_count = len(next(iter(block.values()))) if block else 1
    column = np.full(row_count, "", object)
    column[0] = json.dumps([asdict(finding) for finding in all_findings])
    return block | {_COLUMN: column}


class FindingCollector:
    """Takes the findings out of a source's blocks as they pass."""

    def __init__(self) -> None:
        self._finding_by_text: dict[str, Finding] = {}

    @property
    def findings(self) -> list[Finding]:
        return list(self._finding_by_text.values())

    def strip(self, blocks: Iterable[Arrays]) -> Iterator[Arrays]:
        for block in blocks:
            for finding in _findings_in(block):
                self._add(finding)
            yield {name: values for name, values in block.items() if name != _COLUMN}

    def _add(self, finding: Finding) -> None:
        earlier = self._finding_by_text.get(finding.text)
        if earlier is not None:
            finding = replace(earlier, rows=earlier.rows + finding.rows)
        self._finding_by_text[finding.text] = finding


def _findings_in(block: Arrays) -> list[Finding]:
    texts = [text for text in block.get(_COLUMN, ()) if text]
    return [Finding(**fields) for text in texts for fields in json.loads(text)]
