"""The model's FLOPs, counted once, and the card's peak: the two sides of MFU."""

import re
from collections.abc import Callable

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from raytrain_app.config.resolved import ResolvedConfig
from raytrain_app.core.batch import Batch
from raytrain_app.engine.parallel.replica import Replica

# Dense bf16 and fp16 TFLOP/s, from NVIDIA's data sheets. TF32 has half. The first match counts.
_PEAKS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "A100": 312,
    "L40S": 362,
    "GB200": 2500,
    "B200": 2250,
}
_COUNTED_ROWS = 4


def peak_flops(job: ResolvedConfig, device_name: str, precision: str) -> float | None:
    if job.ofu.peak_tflops:
        return 1e12 * job.ofu.peak_tflops
    peak = next((peak for name, peak in _PEAKS.items() if re.search(rf"\b{name}\b", device_name)), None)
    if peak is None or "MIG" in device_name or (precision == "fp32" and not job.train.tf32):
        return None
    return 1e12 * peak / (2 if precision == "fp32" else 1)


class Flops:
    """An extra forward and backward over a few real samples, which leaves no trace. Others are taken to cost the same.

    Sequences are scaled by their lengths without padding, so the work that padding causes does not count as useful.
    """

    def __init__(self, replica: Replica, job: ResolvedConfig, precision: str) -> None:
        device = replica.objective.device
        self.peak = peak_flops(job, torch.cuda.get_device_name(device) if device.type == "cuda" else "", precision)
        self._replica = replica
        self._per_unit: float | None = None

    def of(self, batch: Batch, rows: np.ndarray, size: int | None, warn: Callable[[str], None]) -> float:
        if not self.peak or not len(rows):
            return 0.0
        lengths = batch.lengths.get("inputs/input_ids", np.ones(len(batch)))
        if self._per_unit is None:
            counted, replica = rows[: min(_COUNTED_ROWS, size or _COUNTED_ROWS)], self._replica
            replica.buffers.save()
            weights = np.array([term.weight for term in replica.objective.terms])
            with FlopCounterMode(display=False) as counter:
                failed = replica.probe(batch, counted, weights, 1.0).mishaps
            if failed:
                self.peak = None  # without this rank's FLOPs, any figure would be too low
                warn(f"MFU is not reported, because counting FLOPs failed ({failed[0].detail}).")
                return 0.0
            self._per_unit = counter.get_total_flops() / len(counted) / max(1, lengths[counted].max())
        return float(self._per_unit * lengths[rows].sum())
