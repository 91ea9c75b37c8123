"""Turns the OFU samples of all nodes into metrics.

A sample is first unclassified. It stays so until a worker on its node has sent metrics for that time, which say whether
the worker was warming up, training, validating or saving a checkpoint. Times are compared only within a node, because
the clocks of different nodes may disagree.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from statistics import fmean
from typing import NamedTuple

from raytrain_app.core.metrics import RankMetrics
from raytrain_app.telemetry.ofu.devices import Sample, short_name
from raytrain_app.telemetry.ofu.sampler import MAX_BUFFERED_SAMPLES
from raytrain_app.telemetry.stats import Row

# Once one GPU has this many training samples, a row stops waiting for the nodes that have none.
_MAX_SAMPLES_WHILE_WAITING = 3
# A sample belongs to a pause if it spends more than this fraction of its interval there.
_PAUSE_FRACTION = 0.05
_MAX_PAUSES_PER_NODE = 1000
_TRAINING = "training"


class _NodeSample(NamedTuple):
    node: str
    sample: Sample


class OfuAggregator:
    """Computes the `ofu` metrics. If `max_clock_mhz` is given, it replaces each GPU's own maximum clock."""

    def __init__(self, max_clock_mhz: float | None) -> None:
        self._max_clock_mhz = max_clock_mhz
        self._unclassified: dict[str, deque[Sample]] = defaultdict(lambda: deque(maxlen=MAX_BUFFERED_SAMPLES))
        # The training samples that are in no row yet.
        self._training_samples: list[_NodeSample] = []
        # Each node's recent pauses, oldest first. A pause is its phase, its start and its end.
        self._pauses: dict[str, deque[tuple[str, float, float]]] = defaultdict(
            lambda: deque(maxlen=_MAX_PAUSES_PER_NODE)
        )

    def add(self, node: str, samples: Iterable[Sample]) -> None:
        self._unclassified[node].extend(samples)

    def update(self, rank_metrics: Sequence[RankMetrics]) -> Row:
        """Takes all ranks' metrics of the next step, and returns the `ofu` entries of that step's row."""
        samples_by_phase = self._classify_samples(rank_metrics)
        self._training_samples += samples_by_phase.pop(_TRAINING, [])
        row: Row = {}
        for phase, node_samples in samples_by_phase.items():
            row[f"ofu/{phase}"] = fmean(self._ofu(sample) for _, sample in node_samples)
        if not self._should_wait_for_nodes(rank_metrics):
            node_samples = self._training_samples
            self._training_samples = []
            row |= self._training_metrics(node_samples)
        return row

    def _classify_samples(self, rank_metrics: Sequence[RankMetrics]) -> dict[str, list[_NodeSample]]:
        """Removes the unclassified samples that these metrics cover, and returns those after warm-up by phase."""
        # The lowest rank on each node stands for that node.
        metrics_by_node = {metrics.node: metrics for metrics in reversed(rank_metrics)}
        samples_by_phase: dict[str, list[_NodeSample]] = defaultdict(list)
        for node, metrics in metrics_by_node.items():
            self._pauses[node].extend(metrics.pauses)
            if not (metrics.train or metrics.validation):
                # These metrics get no row, so the samples are kept for the next ones that do.
                continue
            for sample in self._unclassified.pop(node, ()):
                if sample.end > metrics.sent_at:
                    self._unclassified[node].append(sample)
                elif metrics.warmup_ended_at is not None and sample.start >= metrics.warmup_ended_at:
                    phase = self._phase_of(node, sample)
                    samples_by_phase[phase].append(_NodeSample(node, sample))
        return samples_by_phase

    def _phase_of(self, node: str, sample: Sample) -> str:
        """Returns the kind of pause that overlaps the sample most, or "training" if none overlaps it enough."""
        # Training enters with the threshold as its overlap, so a pause wins only by exceeding the threshold.
        overlaps = {_TRAINING: _PAUSE_FRACTION * (sample.end - sample.start)}
        for phase, start, end in reversed(self._pauses[node]):
            if end < sample.start:
                break
            overlap = max(0, min(end, sample.end) - max(start, sample.start))
            overlaps[phase] = overlaps.get(phase, 0) + overlap
        return max(overlaps, key=lambda phase: overlaps[phase])

    def _should_wait_for_nodes(self, rank_metrics: Sequence[RankMetrics]) -> bool:
        """Nodes sample at different moments. A row waits for all of them, or it would describe only some."""
        worker_nodes = {metrics.node for metrics in rank_metrics}
        sampled_nodes = {node for node, _ in self._training_samples}
        if worker_nodes <= sampled_nodes:
            return False
        samples_per_gpu = Counter((node, sample.gpu.uuid) for node, sample in self._training_samples)
        return max(samples_per_gpu.values(), default=0) < _MAX_SAMPLES_WHILE_WAITING

    def _training_metrics(self, node_samples: list[_NodeSample]) -> Row:
        by_gpu = self._mean_ofu_by(node_samples, key=lambda node, sample: f"ofu_gpu/{node}/{sample.gpu.index}")
        by_node = self._mean_ofu_by(node_samples, key=lambda node, sample: f"ofu_node/{node}")
        by_card = self._mean_ofu_by(node_samples, key=lambda node, sample: f"ofu/{short_name(sample.gpu.name)}")
        samples = [sample for _, sample in node_samples]
        return {
            **by_gpu,
            **by_node,
            **by_card,
            "ofu/overall": fmean(self._ofu(sample) for sample in samples),
            "ofu/slowest": min(by_gpu.values()),
            "ofu/mmaact": fmean(sample.activity for sample in samples),
            "ofu/avg_pclk_mhz": fmean(sample.clock_mhz for sample in samples),
            "ofu/max_clock_mhz": fmean(self._max_clock_of(sample) for sample in samples),
            "ofu/num_samples": len(samples),
        }

    def _mean_ofu_by(self, node_samples: list[_NodeSample], key: Callable[[str, Sample], str]) -> Row:
        """Groups the samples by the metric key that `key` gives them, and returns each group's mean OFU."""
        groups = defaultdict(list)
        for node, sample in node_samples:
            groups[key(node, sample)].append(self._ofu(sample))
        return {metric_key: fmean(values) for metric_key, values in groups.items()}

    def _ofu(self, sample: Sample) -> float:
        return sample.activity * sample.clock_mhz / self._max_clock_of(sample)

    def _max_clock_of(self, sample: Sample) -> float:
        return self._max_clock_mhz or sample.gpu.max_clock_mhz
