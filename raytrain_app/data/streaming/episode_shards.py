"""Divides a robot's episodes into shards, such that few bytes of a file are needed by more than one."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from raytrain_app.data.formats.lerobot_rows import DataFile
from raytrain_app.data.streaming.camera_shards import Camera, EpisodeShard
from raytrain_app.data.streaming.fetching import Stamp
from raytrain_app.utils.storage import Location

# A shard has about this many frames, which take seconds to decode. A small source has smaller ones, where its files
# allow, so that it has up to this many.
_SHARD_FRAMES = 1000
_WANTED_SHARDS = 1024
# Each shard reads its video's index and first packets. They take about this much, and this much more for each frame.
_VIDEO_HEADER_BYTES = 96 << 10
_INDEX_BYTES_PER_FRAME = 10
# A shard ends inside a video only once its clips are this many times as large as that.
_MIN_HEADERS_PER_SHARD = 8


def divide_episodes(
    row_counts: Mapping[int, int],
    cameras: Mapping[str, Camera],
    data_files: Sequence[DataFile],
    stamps: Mapping[Location, Stamp],
) -> list[EpisodeShard]:
    """`row_counts` has the episodes in order, by their numbers. `data_files` is empty unless they hold frames."""
    files_by_episode: dict[int, set[Location]] = defaultdict(set)
    frames_by_video: Counter[Location] = Counter()
    for camera in cameras.values():
        for number, clip in (camera.clips or {}).items():
            files_by_episode[number].add(clip.file)
            frames_by_video[clip.file] += row_counts[number]
    # The keys are the numbers of the files' first episodes.
    data_files_by_episode = defaultdict(list)
    for file in data_files:
        data_files_by_episode[file.episodes[0].number].append(file)
        for episode in file.episodes:
            files_by_episode[episode.number].add(file.location)

    def frames_to_end_in(file: Location) -> float:
        if file not in frames_by_video:
            # A data file's pictures can be read only from its start.
            return float("inf")
        header_bytes = _VIDEO_HEADER_BYTES + _INDEX_BYTES_PER_FRAME * frames_by_video[file]
        share = _MIN_HEADERS_PER_SHARD * header_bytes / max(1, stamps[file].size)
        return max(_SHARD_FRAMES, share * frames_by_video[file])

    numbers = list(row_counts)
    min_frames = min(_SHARD_FRAMES, sum(row_counts.values()) / _WANTED_SHARDS)
    spans = []
    start = 0
    frames = 0
    for stop, number in enumerate(numbers, start=1):
        frames += row_counts[number]
        is_last = stop == len(numbers)
        shared_files = () if is_last else files_by_episode[number] & files_by_episode[numbers[stop]]
        if is_last or frames >= max([min_frames, *map(frames_to_end_in, shared_files)]):
            spans.append(range(start, stop))
            start = stop
            frames = 0

    files_by_shard = [{file for position in span for file in files_by_episode[numbers[position]]} for span in spans]
    shards_by_file = Counter(file for files in files_by_shard for file in files)
    shards = []
    for span, files in zip(spans, files_by_shard, strict=True):
        own_files = [file for file in files if shards_by_file[file] == 1 or file not in frames_by_video]
        own_data_files = [file for position in span for file in data_files_by_episode[numbers[position]]]
        shards.append(EpisodeShard(span, sorted(own_files, key=str), own_data_files))
    return shards
