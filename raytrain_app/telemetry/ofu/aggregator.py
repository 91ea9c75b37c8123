"""From all nodes' samples to metrics. A sample waits until a worker on its node has said what it was doing then."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from statistics import fmean

from raytrain_app.core.metrics import RankMetrics
from raytrain_app.telemetry.ofu.devices import Sample, short_name
from raytrain_app.telemetry.ofu.sampler import MOST_SAMPLES
from raytrain_app.telemetry.stats import Row

_MOST_HELD = 3  # samples of one GPU, after which a silent node is not waited for
_PAUSED = 0.05  # a sample that spends more of its interval than this in a pause belongs to the pause


class OfuAggregator:
    def __init__(self, max_clock_mhz: float | None) -> None:
        self._max_clock_mhz = max_clock_mhz
        self._held: list[tuple[str, Sample]] = []
        self._waiting: dict[str, deque[Sample]] = defaultdict(lambda: deque(maxlen=MOST_SAMPLES))
        self._pauses: dict[str, deque[tuple[str, float, float]]] = defaultdict(lambda: deque(maxlen=1000))

    def add(self, node: str, samples: Iterable[Sample]) -> None:
        self._waiting[node].extend(samples)

    def row(self, reports: Sequence[RankMetrics]) -> Row:
        """Takes each step's reports in turn. Times are compared only within a node, which has one clock."""
        during: dict[str, list[tuple[str, Sample]]] = defaultdict(list)
        for node, report in {each.node: each for each in reversed(reports)}.items():
            self._pauses[node].extend(report.pauses)
            if not (report.train or report.validation):
                continue  # this report makes no row
            waiting, self._waiting[node] = self._waiting[node], deque(maxlen=MOST_SAMPLES)
            for sample in waiting:
                if sample.end > report.sent_at:
                    self._waiting[node].append(sample)
                elif report.warm_since is not None and sample.start >= report.warm_since:
                    during[self._activity(node, sample)].append((node, sample))
        self._held += during.pop("training", [])
        row = {f"ofu/{activity}": fmean(self._ofu(s) for _, s in pairs) for activity, pairs in during.items()}
        # Nodes sample at different moments. A row waits for all of them, or it would speak for only some.
        counts = Counter((node, sample.gpu.uuid) for node, sample in self._held)
        unheard = {report.node for report in reports} - {node for node, _ in counts}
        if unheard and max(counts.values(), default=0) < _MOST_HELD:
            return row
        training, self._held = self._held, []
        samples = [sample for _, sample in training]
        per_gpu = self._means(training, lambda node, sample: f"ofu_gpu/{node}/{sample.gpu.index}")
        row |= per_gpu | self._means(training, lambda node, _: f"ofu_node/{node}")
        row |= self._means(training, lambda _, sample: f"ofu/{short_name(sample.gpu.name)}")
        return row | {
            "ofu/overall": fmean(map(self._ofu, samples)),
            "ofu/slowest": min(per_gpu.values()),
            "ofu/mmaact": fmean(sample.activity for sample in samples),
            "ofu/avg_pclk_mhz": fmean(sample.clock_mhz for sample in samples),
            "ofu/max_clock_mhz": fmean(self._max_clock_mhz or sample.gpu.max_clock_mhz for sample in samples),
            "ofu/num_samples": len(samples),
        }

    def _ofu(self, sample: Sample) -> float:
        return sample.activity * sample.clock_mhz / (self._max_clock_mhz or sample.gpu.max_clock_mhz)

    def _activity(self, node: str, sample: Sample) -> str:
        overlaps = {"training": _PAUSED * (sample.end - sample.start)}
        for activity, start, end in reversed(self._pauses[node]):
            if end < sample.start:
                break
            overlaps[activity] = overlaps.get(activity, 0) + max(0, min(end, sample.end) - max(start, sample.start))
        return max(overlaps, key=overlaps.__getitem__)

    def _means(self, pairs: list[tuple[str, Sample]], key: Callable[[str, Sample], str]) -> Row:
        groups = defaultdict(list)
        for node, sample in pairs:
            groups[key(node, sample)].append(self._ofu(sample))
        return {name: fmean(values) for name, values in groups.items()}
