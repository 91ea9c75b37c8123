"""LeRobot folders with stale metadata, odd videos and odd pictures, each with the right way to read it.

Row f of episode e holds the number 100 e + f in its state. Frame n of an episode's video shows 100 e + n.
"""

import io
import json
import shutil
from fractions import Fraction
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from tests.support import datasets, videos

CAMERA = "observation.images.top"
LENGTHS = (5, 7, 4, 6, 3)
EPISODE_LIST = "meta/episodes/chunk-000/file-000.parquet"


class Case(NamedTuple):
    write: object
    # Each warning of the source holds one of these, and each of these is in a warning.
    warnings: tuple = ()
    # Format version 1 would have trained on other rows or frames.
    is_corrected: bool = False
    # The frame that each row of an episode shows, or None for a masked row.
    frames: object = None


def edit_info(root, **changes):
    path = root / "meta/info.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_list(root, drop=(), **columns):
    """Changes the list of episodes of v3.0. In the names of `columns`, two underscores stand for a slash."""
    table = pq.read_table(root / EPISODE_LIST).drop_columns(list(drop)).to_pydict()
    datasets.write_parquet(root / EPISODE_LIST, table | {key.replace("__", "/"): v for key, v in columns.items()})


def data_file(root, number):
    return root / f"data/chunk-000/file-{number:03d}.parquet"


def damaged(damage, version="v3.0"):
    """Returns a function that writes episodes of `LENGTHS`, and then damages the folder."""

    def write(root):
        damage(datasets.lerobot(root, LENGTHS, version))
        return root

    return write


def split_an_episode(root):
    first = pq.read_table(data_file(root, 0))
    pq.write_table(first[:8], data_file(root, 0))
    pq.write_table(pa.concat_tables([first[8:], pq.read_table(data_file(root, 1))]), data_file(root, 1))


def write_an_episode_twice(root):
    abandoned_take = datasets.frames(episode=4, length=2) | {"action": [[9.0, 9.0]] * 2}
    pq.write_table(pa.concat_tables([pa.table(abandoned_take), pq.read_table(data_file(root, 2))]), data_file(root, 2))


def blank_frame_index(root):
    table = pq.read_table(data_file(root, 0))
    pq.write_table(
        table.drop_columns("frame_index").append_column("frame_index", [[np.nan] * len(table)]), data_file(root, 0)
    )


def write_numbers_as_text(root):
    edit_info(root, fps="10", chunks_size="2.0", codebase_version="2.1")
    records = [{"episode_index": str(number), "length": str(length)} for number, length in enumerate(LENGTHS)]
    (root / "meta/episodes.jsonl").write_text("\n".join(map(json.dumps, records)), encoding="utf-16")


MOVED = "names no file or the wrong one"
# All of these hold the rows of `datasets.lerobot(root, LENGTHS)`.
STALE_INDEXES = {
    "stale file index": Case(damaged(partial(edit_list, data__file_index=[0, 0, 0, 1, 1])), ("for episodes 2, 4.",)),
    "index of absent files": Case(damaged(partial(edit_list, data__chunk_index=[7] * 5)), (MOVED,)),
    "no file index": Case(damaged(partial(edit_list, drop=["data/chunk_index", "data/file_index"])), (MOVED,)),
    "no list": Case(damaged(lambda root: shutil.rmtree(root / "meta/episodes")), ("lists no episodes",)),
    "no list in v2": Case(damaged(lambda root: (root / "meta/episodes.jsonl").unlink(), "v2.1"), ("There are 5",)),
    "stale chunk size": Case(damaged(partial(edit_info, chunks_size=1000), "v2.1"), ("for episodes 2, 3, 4.",)),
    "stale template": Case(damaged(partial(edit_info, data_path="data/{file_index}.parquet")), (MOVED,)),
    "v3.0 labelled v2.1": Case(damaged(partial(edit_info, codebase_version="v2.1")), ("lists no episodes",)),
    "split episode": Case(damaged(split_an_episode), ("Episodes 1 are each spread",), is_corrected=True),
    "copied file": Case(
        damaged(lambda root: shutil.copy(data_file(root, 0), data_file(root, 3))), ("Episodes 0, 1 also have rows",)
    ),
    "written twice": Case(damaged(write_an_episode_twice), ("written more than once",), is_corrected=True),
    "stale length": Case(damaged(partial(edit_list, length=[5, 7, 4, 6, 2])), ("Episodes 4 have more rows",)),
    "stale ranges": Case(damaged(partial(edit_list, dataset_from_index=[0] * 5, dataset_to_index=[1] * 5))),
    "frame_index of NaN": Case(damaged(blank_frame_index)),
    "numbers as text": Case(damaged(write_numbers_as_text, "v2.1")),
}


def own_videos(ticks, rate=10, frames=range(10), timestamps=None, fps=10, renumber=False, first_tick=0):
    """Returns a function that writes two episodes of v2.1, whose videos have frames at `ticks` / `rate` seconds."""
    ticks = list(ticks)
    frames = list(frames)

    def keep_rows(columns):
        columns = {name: [values[frame] for frame in frames] for name, values in columns.items()}
        if renumber:
            columns["frame_index"] = list(range(len(frames)))
        return columns | {"timestamp": np.array(frames) / 10 if timestamps is None else timestamps}

    def write(root):
        datasets.lerobot(root, [frames[-1] + 1] * 2, change=keep_rows)
        records = [{"episode_index": episode, "length": len(frames)} for episode in range(2)]
        (root / "meta/episodes.jsonl").write_text("\n".join(map(json.dumps, records)))
        template = "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4"
        videos.declare(root, CAMERA, video_path=template, fps=fps)
        for episode in range(2):
            images = [videos.numbered(100 * episode + max(0, tick - first_tick)) for tick in ticks]
            videos.write_video(videos.video_file(root, episode), images, fps=rate, ticks=ticks)
        return root

    return write


def joined_videos(files=((0, 1, 2),), counts=(10, 10, 10), rate=10, rows=10, fps=10, suffix="mp4", **listed):
    """Returns a function that writes three episodes of v3.0. `files` has each video's episodes, which have `counts`
    frames. `listed` replaces columns that say where the clips are, or removes them with None.
    """

    def write(root):
        datasets.lerobot(root, [rows] * 3, "v3.0", change=lambda each: each | {"timestamp": np.arange(rows) / fps})
        template = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}." + suffix
        videos.declare(root, CAMERA, video_path=template, fps=fps)
        places = {name: [0] * 3 for name in ("chunk_index", "file_index", "from_timestamp", "to_timestamp")}
        for file_index, episodes in enumerate(files):
            images = []
            for episode in episodes:
                places["file_index"][episode] = file_index
                places["from_timestamp"][episode] = float(len(images) / rate)
                images += [videos.numbered(100 * episode + frame) for frame in range(counts[episode])]
                places["to_timestamp"][episode] = float(len(images) / rate)
            path = root / template.format(video_key=CAMERA, chunk_index=0, file_index=file_index)
            videos.write_video(path, images, fps=rate)
        edit_list(root, **{f"videos/{CAMERA}/{name}": v for name, v in (places | listed).items() if v is not None})
        return root

    return write


def without_first_frames(root):
    """Writes one video of three episodes, each of which has lost its first two frames."""
    joined_videos()(root)
    ticks = [tick for tick in range(30) if tick % 10 >= 2]
    images = [videos.numbered(100 * (tick // 10) + tick % 10) for tick in ticks]
    videos.write_video(next(root.rglob("*.mp4")), images, ticks=ticks)
    return root


EVERY = list(range(10))
THIRDS = list(range(0, 30, 3))
MASKED = ("has no frame at a row's time", "frames are missing, and are masked")
FOUND = ("Their clips were found",)
DRIFTING = np.array([0.03, 0.12, 0.3, 0.41, 0.6, 0.69, 0.8, 0.97, 1.08, 1.19])
JITTERY = np.array([0, 10, 17, 27, 33, 43, 53, 66, 80, 90]) / 100
FAST = {"counts": (30, 30, 30), "rate": 30}
VIDEOS = {
    "faster": Case(own_videos(range(30), 30), (), True, THIRDS),
    "faster and joined": Case(joined_videos(**FAST), (), True, THIRDS),
    "Matroska": Case(joined_videos(suffix="mkv", **FAST), (), True, THIRDS),
    "AVI with B-frames": Case(joined_videos(suffix="avi"), (), True, EVERY),
    "faster AVI": Case(joined_videos(suffix="avi", **FAST), (), True, THIRDS),
    "29.97": Case(own_videos(range(30), Fraction(30000, 1001)), (), True, THIRDS),
    "25 against 10": Case(own_videos(range(25), 25), (), True, [0, 2, 5, 7, 10, 12, 15, 17, 20, 22]),
    "slower": Case(own_videos(range(5), 5), MASKED, True, [0, None, 1, None, 2, None, 3, None, 4, None]),
    "dropped frames": Case(own_videos([0, 1, 2, 5, 6, 7, 8, 9]), MASKED, True, [0, 1, 2, None, None, *range(5, 10)]),
    "late first pts": Case(own_videos(range(45, 75), 30, first_tick=45), (), True, THIRDS),
    "first frames dropped": Case(own_videos(range(2, 10)), MASKED, True, [None, None, *range(2, 10)]),
    "first frames of joined dropped": Case(without_first_frames, MASKED, True, [None, None, *range(2, 10)]),
    "as many frames by chance": Case(
        own_videos([*range(5), *range(15, 20)], 20), MASKED, True, [0, 2, 4, *[None] * 5, 16, 18]
    ),
    "a stall": Case(own_videos([*range(4), *range(5, 11)]), ("gaps in time",), False, [*range(4), *range(5, 11)]),
    "a stall at another rate": Case(
        own_videos([*range(4), *range(6, 12)], 7), ("mislabelled",), False, [*range(4), *range(6, 12)]
    ),
    "edit list": Case(own_videos(range(-2, 30), 30), (), True, THIRDS),
    "one frame more": Case(own_videos(range(11)), (), False, EVERY),
    "much longer": Case(own_videos(range(20)), ("goes on after",), False, EVERY),
    "ends early": Case(own_videos(range(8)), MASKED, False, [*range(8), None, None]),
    "mislabelled rate": Case(own_videos(range(10), 30), ("taken to be mislabelled",), False, EVERY),
    "milliseconds": Case(own_videos(range(30), 30, timestamps=np.arange(10) * 100), (), True, THIRDS),
    "epoch": Case(own_videos(range(30), 30, timestamps=1.7e9 + np.arange(10) / 10), (), True, THIRDS),
    "constant timestamps": Case(own_videos(range(30), 30, timestamps=np.zeros(10)), (), True, THIRDS),
    "wall clock": Case(own_videos(range(10), timestamps=DRIFTING), (), False, EVERY),
    "wall clock and a frame more": Case(
        own_videos(range(11), timestamps=DRIFTING), ("matched by frame number",), False, EVERY
    ),
    "variable rate": Case(
        own_videos([0, 10, 17, 27, 33, 43, 53, 80, 90], 100, timestamps=JITTERY),
        (*MASKED, "by their timestamps"),
        True,
        [0, 10, 17, 27, 33, 43, 53, None, 80, 90],
    ),
    "wrong fps": Case(own_videos(range(30), 30, fps=30), ("do not run at", "by their timestamps"), True, THIRDS),
    "trimmed rows": Case(own_videos(range(30), 30, frames=range(4, 10)), (), True, THIRDS[4:]),
    "trimmed and renumbered": Case(
        own_videos(range(10), frames=range(4, 10), renumber=True), ("by their timestamps",), True, EVERY[4:]
    ),
    "a gap": Case(own_videos(range(10), frames=[0, 1, 2, 7, 8, 9]), ("episode 0 frame 7",), False, [0, 1, 2, 7, 8, 9]),
    "inclusive end": Case(joined_videos(files=[[0], [1], [2]], to_timestamp=[0.9] * 3), (), True, EVERY),
    "inclusive and joined": Case(joined_videos(to_timestamp=[0.9, 1.9, 2.9]), (), True, EVERY),
    "shuffled clips": Case(joined_videos(files=[[2, 0], [1]]), (), False, EVERY),
    "short clips": Case(joined_videos(counts=(9, 9, 9)), MASKED, False, [*range(9), None]),
    "overlapping short clips": Case(
        joined_videos(counts=(8, 8, 8), to_timestamp=[1.0, 1.8, 2.6]),
        (*MASKED, "overlap another", "do not add up"),
        True,
        [*range(8), None, None],
    ),
    "frames to spare": Case(
        joined_videos(counts=(10, 10, 14), to_timestamp=[1, 2, 3]), ("do not add up",), False, EVERY
    ),
    "rounded times": Case(
        joined_videos(rate=30, fps=30, from_timestamp=[0, 0.3, 0.7], to_timestamp=[0.3, 0.7, 1.0]), FOUND, True, EVERY
    ),
    "times at the wrong rate": Case(
        joined_videos(rate=30, from_timestamp=[0, 1, 2], to_timestamp=[1, 2, 3]), (*FOUND, "mislabelled"), True, EVERY
    ),
    "stale video index": Case(joined_videos(files=[[0], [1, 2]], file_index=[0, 0, 1]), FOUND, True, EVERY),
    "stale index of faster video": Case(
        joined_videos(files=[[0, 1], [2]], file_index=[0, 0, 0], **FAST), FOUND, True, THIRDS
    ),
    "times that run on": Case(
        joined_videos(files=[[0], [1, 2]], from_timestamp=[0, 1, 2], to_timestamp=[1, 2, 3]), FOUND, True, EVERY
    ),
    "no video index": Case(joined_videos(files=[[0], [1, 2]], file_index=None), FOUND, True, EVERY),
}


def encoded(image, kind="PNG", **options):
    data = io.BytesIO()
    image.save(data, kind, **options)
    return {"bytes": data.getvalue(), "path": None}


def embedded(cell_of, dtype="image", **feature):
    """Returns a function that writes two episodes. `cell_of` takes the folder, a row's number and its picture."""

    def write(root):
        def add_cells(columns):
            numbers = [int(state[0]) for state in columns["observation.state"]]
            return columns | {CAMERA: [cell_of(root, number, videos.numbered(number)) for number in numbers]}

        datasets.lerobot(root, (2, 2), change=add_cells)
        edit_info(root, features={CAMERA: {"dtype": dtype, "shape": ["64", "96", "3"]} | feature})
        return root

    return write


def converted(mode, kind="PNG"):
    return embedded(lambda root, number, pixels: encoded(Image.fromarray(pixels).convert(mode), kind))


def on_its_side(root, number, pixels):
    exif = Image.Exif()
    exif[0x0112] = 6
    return encoded(Image.fromarray(np.rot90(pixels)), "JPEG", exif=exif)


def translucent(root, number, pixels):
    return encoded(Image.fromarray(np.dstack([pixels, pixels[..., 0]])))


def in_images_folder(root, number, pixels, absolute=False):
    path = f"images/{CAMERA}/episode_{number // 100:06d}/frame_{number % 100:06d}.png"
    (root / path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(root / path)
    return {"bytes": None, "path": f"/recordings/bot/{path}" if absolute else path.rpartition("/")[2]}


PICTURES = {
    "palette": Case(converted("P")),
    "CMYK": Case(converted("CMYK", "JPEG")),
    "opaque alpha": Case(converted("RGBA")),
    "alpha": Case(embedded(translucent), ("alpha channel",)),
    "EXIF": Case(embedded(on_its_side), ("turned upright",), is_corrected=True),
    "name only": Case(embedded(in_images_folder), is_corrected=True),
    "absolute path": Case(embedded(partial(in_images_folder, absolute=True))),
    "array": Case(embedded(lambda root, number, pixels: pixels.tolist(), dtype="uint8")),
    "floats, channels first": Case(embedded(lambda root, number, pixels: (pixels.transpose(2, 0, 1) / 255).tolist())),
    "raw bytes": Case(embedded(lambda root, number, pixels: pixels.tobytes())),
    "8-bit depth": Case(embedded(lambda root, number, pixels: videos.png(pixels), is_depth_map=True), ("depth map",)),
}


def deep_video(root, pixel_format, codec="h264", **info):
    datasets.lerobot(root, (2,))
    edit_info(root, video_path="{video_key}.mkv", features={CAMERA: {"dtype": "video", "info": info}})
    videos.write_video(root / f"{CAMERA}.mkv", [videos.numbered(1)] * 2, codec, pixel_format=pixel_format)
    return root


MILLIMETRES = np.linspace(400, 2000, 64).reshape(8, 8)
# Each of these writes a folder whose camera must be refused.
DEPTHS = {
    "16-bit PNG": embedded(lambda *_: encoded(Image.fromarray(MILLIMETRES.astype(np.uint16)))),
    "16-bit TIFF": embedded(lambda *_: encoded(Image.fromarray(MILLIMETRES.astype(np.uint16)), "TIFF")),
    "big-endian TIFF": embedded(lambda *_: encoded(Image.fromarray(MILLIMETRES.astype(">u2")), "TIFF")),
    "float TIFF": embedded(lambda *_: encoded(Image.fromarray(np.float32(MILLIMETRES / 1000)), "TIFF")),
    "array of metres": embedded(lambda *_: (MILLIMETRES / 2000).tolist()),
    "grey video": partial(deep_video, pixel_format="gray10le", **{"video.is_depth_map": True}),
    "16-bit video": partial(deep_video, pixel_format="gray16le", codec="ffv1"),
    "declared video": partial(deep_video, pixel_format="yuv420p10le", **{"video.is_depth_map": True}),
}
