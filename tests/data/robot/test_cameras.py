"""Cameras, from files to batches.

Frame f of episode e has the number 100 e + f. Its state holds that number, and its image shows it.
"""

from fractions import Fraction

import numpy as np
import pytest

from raytrain_app.data.prepare import run_in_process
from raytrain_app.errors import JobError
from raytrain_app.job.resolver import JobResolver, resolve
from tests.data.support import training_samples
from tests.support import datasets, videos
from tests.support.jobs import lines, policy_job, run_engine

TOP_CAMERA = {"data__sources__0__cameras": ["top"], "task__image_size": 48, "data__validation": 0}
DEFAULT_LENGTHS = (5, 7, 4)


def numbers_shown(resolved, slot=0, source_id=0):
    """Maps the number in each sample's state to the number that its image shows, or to None if the image is masked."""
    batch = training_samples(resolved)
    batch = batch.take(np.flatnonzero(batch.tags["source"] == source_id))
    robot = resolved.mixture.spec.robots[resolved.mixture.sources[source_id].embodiment]
    state_numbers = robot.state.restore(batch.inputs["state"])[:, 0].round().astype(int).tolist()
    images = batch.inputs["images"][:, slot]
    image_mask = batch.inputs["image_mask"][:, slot]
    assert not images[~image_mask].any()
    shown = {}
    for state_number, image, is_present in zip(state_numbers, images, image_mask, strict=True):
        shown[state_number] = videos.number_in(image) if is_present else None
    return shown


def aligned(lengths, episodes=None):
    """Returns what `numbers_shown` gives if every frame of the episodes lines up with its row."""
    numbers = []
    for episode in episodes or range(len(lengths)):
        numbers += [100 * episode + frame for frame in range(lengths[episode])]
    return {number: number for number in numbers}


def last_update_count(run_folder):
    return lines(run_folder / "metrics.jsonl")[-1]["train/updates"]


@pytest.mark.parametrize("codec", videos.ENCODERS)
@pytest.mark.parametrize(("version", "fps"), [("v2.1", 10), ("v3.0", Fraction(30000, 1001))])
def test_frames_line_up_with_their_rows(tmp_path, monkeypatch, version, fps, codec):
    def add_wrong_timestamps(columns):
        return columns | {"timestamp": [0.37 * frame for frame in columns["frame_index"]]}

    monkeypatch.setattr("raytrain_app.data.robot.cameras._FRAMES_PER_TASK", 8)
    lengths = (5, 7, 1, 11, 6)
    root = videos.filmed(tmp_path / "bot", lengths, version, codec, fps=fps, change=add_wrong_timestamps)
    assert numbers_shown(resolve(policy_job(root, **TOP_CAMERA))) == aligned(lengths)
    two_episodes = resolve(policy_job(root, **TOP_CAMERA, data__sources__0__episodes=[1, 4]))
    assert numbers_shown(two_episodes) == aligned(lengths, episodes=[1, 4])


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_embedded_images_follow_their_rows_through_a_shuffle(tmp_path, version):
    def embed_images_and_reverse(columns):
        numbers = [int(state[0]) for state in columns["observation.state"]]
        cells = [{"bytes": videos.png(videos.numbered(number)), "path": ""} for number in numbers]
        if columns["episode_index"][0] == 1:
            cells[2] = None
            cells[3] = {"bytes": None, "path": "beside.png"}
        columns = columns | {"observation.top": cells}
        return {name: values[::-1] for name, values in columns.items()}

    root = datasets.lerobot(tmp_path / "bot", version=version, change=embed_images_and_reverse)
    videos.declare(root, "observation.top", "image")
    (root / "beside.png").write_bytes(videos.png(videos.numbered(103)))
    assert numbers_shown(resolve(policy_job(root, **TOP_CAMERA))) == aligned(DEFAULT_LENGTHS) | {102: None}


def test_rows_cut_from_a_whole_video_and_a_video_cut_short(tmp_path):
    def keep_odd_frames(columns):
        return {name: values[1::2] for name, values in columns.items()}

    root = datasets.lerobot(tmp_path / "bot", lengths=(6, 6), change=keep_odd_frames)
    videos.filmed(root, lengths=(6, 4))
    assert numbers_shown(resolve(policy_job(root, **TOP_CAMERA))) == {1: 1, 3: 3, 5: 5, 101: 101, 103: 103, 105: None}


@pytest.mark.slow
def test_robots_with_different_cameras_missing_video_and_none(tmp_path):
    two_cameras = videos.filmed(tmp_path / "one")
    videos.video_file(two_cameras, 1).unlink()
    black_frames = [np.zeros((64, 64, 3), np.uint8)] * 4
    videos.write_video(videos.video_file(two_cameras, 2, "wrist"), black_frames)
    videos.declare(two_cameras, "wrist")
    one_camera = videos.filmed(tmp_path / "two", key="side", robot="two")
    no_camera = datasets.lerobot(tmp_path / "c", robot="c")
    job = policy_job(
        two_cameras, one_camera, no_camera, data__sources__1__cameras="side", train__steps=20, **TOP_CAMERA
    )
    job.data.sources[0].cameras.append("wrist")

    resolved = resolve(job)
    all_aligned = aligned(DEFAULT_LENGTHS)
    all_masked = dict.fromkeys(all_aligned)
    episode_1_masked = dict.fromkeys(aligned(DEFAULT_LENGTHS, episodes=[1]))
    assert numbers_shown(resolved, slot=0, source_id=0) == all_aligned | episode_1_masked
    assert numbers_shown(resolved, slot=0, source_id=1) == all_aligned
    assert numbers_shown(resolved, slot=1, source_id=1) == all_masked
    assert numbers_shown(resolved, slot=0, source_id=2) == all_masked
    assert "one, observation.images.top: 7 of 16 frames are missing, and are masked." in resolved.warnings
    assert "one, wrist: 4 of 16 frames are black." in resolved.warnings

    run_engine(job, tmp_path / "run", world_size=2)
    assert last_update_count(tmp_path / "run") == 20


def test_decoding_happens_once_and_goes_on_where_it_was_stopped(tmp_path, monkeypatch):
    monkeypatch.setattr("raytrain_app.data.robot.cameras._FRAMES_PER_TASK", 5)
    lengths = (5, 5, 5, 5)
    job = policy_job(videos.filmed(tmp_path / "bot", lengths), **TOP_CAMERA)
    started_tasks = []

    def interrupt_the_fifth_task(tasks, local):
        """One task reads the rows, and four more decode an episode each."""
        for task in tasks:
            if len(started_tasks) == 4:
                raise KeyboardInterrupt
            started_tasks.append(task)
            yield task()

    with pytest.raises(KeyboardInterrupt):
        JobResolver(job).prepare(interrupt_the_fifth_task)

    progress_lines = []
    resolver = JobResolver(job)
    resolver.prepare(run_in_process, progress_lines.append)
    resolved = resolver.resolve()
    assert progress_lines == [f"Decoding bot, observation.images.top: {percentage}%" for percentage in (75, 100)]
    assert numbers_shown(resolved) == aligned(lengths)
    assert not list(tmp_path.glob("runs/.cache/.parts/*"))
    jpegs = resolved.mixture.sources[0].cameras["observation.images.top"].arrays["jpeg[]"]
    uncompressed_bytes = sum(lengths) * 48 * 48 * 3
    assert jpegs.nbytes < uncompressed_bytes / 3
    JobResolver(job).prepare(lambda tasks, local: pytest.fail("it was prepared again"))


def delete_every_video(root):
    for file in list(root.rglob("*.mp4")):
        file.unlink()


def replace_a_video_with_a_playlist(root):
    videos.video_file(root, 1).write_text("ffconcat version 1.0\nfile episode_000000.mp4\n")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (delete_every_video, "declared, but has no files"),
        (lambda root: videos.video_file(root, 1).write_bytes(b"not a video" * 99), "000001.mp4 cannot be decoded"),
        (lambda root: videos.video_file(root, 1).write_bytes(b"version https://git-lfs.x"), "git lfs pull"),
        (replace_a_video_with_a_playlist, "cannot be decoded"),
        (lambda root: videos.declare(root, "other.top"), "no one camera called top"),
        (lambda root: videos.declare(root, "x", video_path="../{video_key}.mp4"), "no path inside the dataset"),
        (lambda root: videos.declare(root, "x", video_path="/{video_key}.mp4"), "no path inside the dataset"),
        (lambda root: videos.declare(root, "x", video_path=None), "missing or wrong field"),
    ],
)
def test_a_bad_camera_is_named(tmp_path, damage, message):
    root = videos.filmed(tmp_path / "bot")
    damage(root)
    with pytest.raises(JobError, match=message):
        resolve(policy_job(root, **TOP_CAMERA))


def test_neither_a_cameras_name_nor_an_images_path_can_leave_the_dataset(tmp_path):
    def name_an_outside_image(columns):
        cell = {"bytes": None, "path": "../outside.png"}
        return columns | {"top": [cell] * len(columns["action"])}

    root = datasets.lerobot(tmp_path / "bot", change=name_an_outside_image)
    (tmp_path / "outside.png").write_bytes(videos.png(videos.numbered(1)))
    videos.declare(root, "top", "image")
    videos.declare(root, "../../x", video_path="videos/{video_key}.mp4")
    for camera in ("top", "../../x"):
        with pytest.raises(JobError, match="no path inside the dataset"):
            resolve(policy_job(root, data__sources__0__cameras=[camera]))


@pytest.mark.slow
def test_real_av1_and_h264_train_where_some_are_missing(robots, tmp_path):
    sources = [
        {"path": robots / "dobot_cr5", "cameras": ["top"], "episodes": [0, 5]},
        {"path": robots / "gr1_arms", "cameras": ["ego_view"], "episodes": [0, 1]},
    ]
    job = policy_job(robots, data__sources=sources, run__storage=str(tmp_path), task__image_size=32)
    dobot, gr1 = resolve(job).mixture.sources
    (dobot_frames,) = dobot.cameras.values()
    (gr1_frames,) = gr1.cameras.values()
    assert dobot_frames.count_true("present") == 197
    assert dobot_frames.rows > 197
    assert gr1_frames.count_true("present") == 886
    assert gr1_frames.rows == 886
    run_engine(job, tmp_path / "run")
    assert last_update_count(tmp_path / "run") == 10
