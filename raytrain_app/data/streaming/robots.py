"""Opens a LeRobot folder's cameras for reading in place, once its states and actions have been prepared."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import numpy as np

from raytrain_app.config.data import Source
from raytrain_app.core.batch import Arrays
from raytrain_app.data.cache import CacheEntry, StoredRows
from raytrain_app.data.findings import Finding, with_findings
from raytrain_app.data.formats.joined_videos import Clip
from raytrain_app.data.formats.lerobot import LeRobotReader
from raytrain_app.data.formats.lerobot_rows import DataFile, read_each, read_episode_rows
from raytrain_app.data.formats.reader import Executor
from raytrain_app.data.robot.cameras import CameraDecoder
from raytrain_app.data.source import PreparedSource
from raytrain_app.data.split import EpisodeSubset, Split, Subset, split_episodes
from raytrain_app.data.store import Store
from raytrain_app.data.streaming.budget import StreamSettings, plan_budget
from raytrain_app.data.streaming.camera_shards import Camera, CameraShards
from raytrain_app.data.streaming.converted import ConvertedShard
from raytrain_app.data.streaming.episode_shards import divide_episodes
from raytrain_app.data.streaming.fetching import stamp_files
from raytrain_app.data.streaming.loader import ShardLoader
from raytrain_app.data.streaming.rows import StreamedRows
from raytrain_app.data.streaming.shard_cache import ShardCache, Workspace
from raytrain_app.data.streaming.shuffle import ShardShuffle
from raytrain_app.data.streaming.survey import Footprint, Measurer, describe_files, remember, survey_folder
from raytrain_app.errors import format_list

# Neighbouring frames are much alike, so a robot's window is wider than a table's.
_MAX_WIDTH = 32
_FILES_PER_TASK = 64


class StreamedCameras:
    """The cameras of a source with `cache: false`. `rows_key` is the cache's key for its states and actions."""

    def __init__(
        self,
        reader: LeRobotReader,
        decoders: Mapping[CameraDecoder, list[object]],
        rows_key: str,
        source: Source,
        settings: StreamSettings,
    ) -> None:
        self._reader = reader
        self._decoders = list(decoders)
        self._source = source
        self._settings = settings
        for decoder in decoders:
            decoder.check()
        self._stamps = stamp_files(dict.fromkeys(file for decoder in decoders for file in decoder.files))
        # The keys stand for all the files. Each camera's entry holds its frames in the first shard, as a sample.
        entry_for = partial(CacheEntry, settings.cache, reader.files[:1])
        all_settings = [rows_key, describe_files(self._stamps), *([each.key, *decoders[each]] for each in decoders)]
        self._time_entry = entry_for([rows_key, "timestamp"])
        self._entries = {decoder.key: entry_for([*all_settings, decoder.key]) for decoder in decoders}
        self._key = self._entries[self._decoders[0].key].key
        self._folder = survey_folder(settings.cache, self._key)

    def prepare(
        self, source: PreparedSource, executor: Executor, validation_fraction: float, on_progress: Callable[[str], None]
    ) -> tuple[PreparedSource, dict[str, StoredRows]]:
        """Takes the source without its cameras. Returns it with its shards, and a sample of each camera's frames."""
        store = source.store
        numbers = store.arrays["#episode"][store.episode_starts[:-1]].tolist()
        row_counts = dict(zip(numbers, np.diff(store.episode_starts).tolist(), strict=True))
        on_progress(f"Finding the clips of {source.name}.")
        plans = remember(self._folder / "clips.json", partial(self._find_clips, row_counts))
        cameras = {each.key: Camera(each.frame_reader, self._clips(plans.get(each.key))) for each in self._decoders}
        data_files = self._reader.data_files if len(plans) < len(cameras) else []
        shards = divide_episodes(row_counts, cameras, data_files, self._stamps)
        time_store = self._prepare_times(executor) if plans else None
        converter = CameraShards(self._key, shards, cameras, store, time_store, self._stamps, self._settings.timeout_s)
        loader = ShardLoader(converter, ShardCache(self._settings.limit_bytes), self._folder / "counts")

        on_progress(f"Sampling the cameras of {source.name}.")
        is_stale = any(entry.stored is None for entry in self._entries.values())
        take_sample = partial(self._take_sample, converter, loader, plans)
        footprint = Footprint(*remember(self._folder / "sample.json", take_sample, is_stale))
        samples = {key: entry.stored for key, entry in self._entries.items() if entry.stored is not None}

        bounds = store.episode_starts[[*(shard.episodes.start for shard in shards), len(numbers)]]
        sizes = np.diff(bounds)
        largest = footprint.of_shard(int(sizes.max()))
        budget = plan_budget(self._settings, source.name, largest, len(shards), self._source.shuffle_shards, _MAX_WIDTH)
        split = Split(source.training, source.validation)
        if 1 <= validation_fraction * len(shards) < len(shards):
            # Whole shards are held out, so that a validation reads no others.
            split = split_episodes(bounds, validation_fraction)
        start_positions = _rows_before(split.training, bounds)
        rows = StreamedRows(
            replace(loader, cache=budget.cache, peak_bytes_per_size=footprint.peak_bytes_per_size),
            budget,
            content=f"{source.content}, with cameras in {describe_files(self._stamps)}",
            sample=split,
            start_rows=bounds[:-1],
            sizes=sizes,
            validation_sizes=sizes - np.diff(start_positions),
            known_doubts=[f"{key}: {finding.text}" for key, frames in samples.items() for finding in frames.findings],
        )
        shuffle = ShardShuffle(rows, start_positions[:-1], budget.width, budget.max_rows_ahead(float(sizes.mean())))
        streamed = replace(source, training=split.training, validation=split.validation, in_place=rows, shuffle=shuffle)
        return streamed, samples

    def _find_clips(self, row_counts: Mapping[int, int]) -> dict[str, Any]:
        """Returns, in JSON's types, the clips and the findings of each camera that is in videos."""
        plans = {}
        for decoder in self._decoders:
            if decoder.clip_finder is None:
                continue
            plan = decoder.clip_finder.find(row_counts)
            clips = {number: clip for number, clip in plan.clips.items() if clip.file in self._stamps}
            findings = list(plan.findings)
            if missing := [number for number in row_counts if number not in clips]:
                findings.append(Finding(f"Episodes {format_list(missing, 8)} have no video, so it is masked in them."))
            plans[decoder.key] = {
                "clips": [[number, clip.file.path, clip.start, clip.end, clip.limit] for number, clip in clips.items()],
                "findings": [asdict(finding) for finding in findings],
            }
        return plans

    def _clips(self, plan: Mapping[str, Any] | None) -> dict[int, Clip] | None:
        if plan is None:
            return None
        # One object for each file keeps the pickled source small.
        file_by_path = {file.path: file for file in self._stamps}
        return {number: Clip(file_by_path[path], *times) for number, path, *times in plan["clips"]}

    def _prepare_times(self, executor: Executor) -> Store:
        """Matching frames to rows needs the timestamps, and a data file may hold those of hundreds of shards."""
        root = self._reader.metadata.root

        def read_blocks() -> Iterator[Arrays]:
            files = self._reader.data_files
            starts = range(0, len(files), _FILES_PER_TASK)
            tasks = [partial(_read_times, files[start : start + _FILES_PER_TASK]) for start in starts]
            yield from executor(tasks, root.is_local)

        return self._time_entry.get_or_write(read_blocks, root).store

    def _take_sample(self, converter: CameraShards, loader: ShardLoader, plans: Mapping[str, Any]) -> Footprint:
        blocks: dict[str, list[Arrays]] = defaultdict(list)

        def convert(workspace: Workspace) -> ConvertedShard:
            blocks.clear()
            return converter.convert(0, workspace, on_frames=lambda key, block: blocks[key].append(block))

        measurer = Measurer(loader)
        measurer.convert(0, convert)
        for key, entry in self._entries.items():
            findings = [Finding(**fields) for fields in plans[key]["findings"]] if key in plans else []
            camera_blocks = [with_findings({}, findings), *blocks[key]]
            entry.get_or_write(camera_blocks.copy, self._reader.metadata.root)
        return measurer.footprint


def _read_times(files: Sequence[DataFile]) -> Arrays:
    episodes_by_file = read_each(read_episode_rows, files)
    return {"timestamp": np.concatenate([rows.timestamps for episodes in episodes_by_file for rows in episodes])}


def _rows_before(subset: Subset, rows: np.ndarray) -> np.ndarray:
    """Returns how many of the subset's rows come before each of these rows, at which episodes start."""
    if not isinstance(subset, EpisodeSubset):
        # A validation source has nothing to train on.
        return np.zeros_like(rows)
    return subset.start_positions[np.searchsorted(subset.start_rows, rows)]
