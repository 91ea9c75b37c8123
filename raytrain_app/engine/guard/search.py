"""Finding the samples behind a bad gradient, on one rank and without communication."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from raytrain_app.engine.parallel.replica import BackwardResult


@dataclass
class Findings:
    blamed: dict[str, list[int]] = field(default_factory=dict)  # rows, by kind of fault
    refusal: str = ""  # what the model raised on a small batch

    @property
    def count(self) -> int:
        return sum(map(len, self.blamed.values()))


def search(
    probe: Callable[[np.ndarray], BackwardResult], parts: list[np.ndarray], *, limit: float, enough: float, bisect: bool
) -> Findings:
    """Blames rows whose loss is not finite, or whose gradient is not finite or has a norm above `limit`.

    It stops once it has blamed more than `enough`, and so runs at most two probes a row. Without `bisect`, a
    micro-batch whose fault is not plain from its losses is blamed whole.
    """
    findings = Findings()
    pending = parts[::-1]
    while pending and findings.count <= enough:
        rows = pending.pop()
        result = probe(rows)
        bad = result.bad_losses
        if result.mishaps:
            if result.mishaps[0].failure:
                findings.refusal = result.mishaps[0].detail
                break
            if len(rows) > 1:
                pending += np.array_split(rows, 2)[::-1]
        elif bad.any() and not bad.all():  # the other rows' losses are finite, so the model keeps samples apart
            findings.blamed.setdefault("nonfinite_loss", []).extend(rows[bad].tolist())
            if bisect:
                pending.append(rows[~bad])
        elif bad.any() or math.isinf(result.norm) or result.norm > limit:
            if bisect and len(rows) > 1:
                pending += np.array_split(rows, 2)[::-1]
            else:
                kind = "nonfinite_loss" if bad.any() else "nonfinite_grad" if math.isinf(result.norm) else "spike"
                findings.blamed.setdefault(kind, []).extend(rows.tolist())
    return findings
