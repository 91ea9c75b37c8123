"""Cameras, from files to batches."""

from fractions import Fraction

import numpy as np
import pytest

from raytrain_app.core.batch import Batch
from raytrain_app.data.plan import DataShard
from raytrain_app.data.prepare import run_in_process
from raytrain_app.errors import JobError
from raytrain_app.job.resolver import JobResolver, resolve
from tests.support import datasets, videos
from tests.support.jobs import lines, policy_job, run_engine

TOP = {"data__sources__0__cameras": ["top"], "task__image_size": 48, "data__validation": 0}


def seen(resolved, slot=0, source=0):
    """What each row's frame shows, by what its state says. None where it is masked."""
    batch = Batch.join(list(resolved.training_batches(DataShard(), 0)))
    batch = batch.take(np.flatnonzero(batch.tags["source"] == source))
    robot = resolved.mixture.spec.robots[resolved.mixture.sources[source].embodiment]
    states = robot.state.restore(batch.inputs["state"])[:, 0].round().astype(int).tolist()
    images, masks = batch.inputs["images"][:, slot], batch.inputs["image_mask"][:, slot]
    assert not images[~masks].any()
    return {
        state: videos.number_in(image) if mask else None
        for state, image, mask in zip(states, images, masks, strict=True)
    }


def numbers(lengths):
    return {100 * episode + frame: 100 * episode + frame for episode, n in enumerate(lengths) for frame in range(n)}


@pytest.mark.parametrize("codec", videos.ENCODERS)
@pytest.mark.parametrize(("version", "fps"), [("v2.1", 10), ("v3.0", Fraction(30000, 1001))])
def test_frames_line_up_with_their_rows(tmp_path, monkeypatch, version, fps, codec):
    monkeypatch.setattr("raytrain_app.data.robot.cameras._PART_FRAMES", 8)
    lengths = (5, 7, 1, 11, 6)
    drifting = lambda columns: columns | {"timestamp": [0.37 * frame for frame in columns["frame_index"]]}  # noqa: E731
    root = videos.filmed(tmp_path / "bot", lengths, version, codec, fps=fps, change=drifting)
    assert seen(resolve(policy_job(root, **TOP))) == numbers(lengths)
    some = seen(resolve(policy_job(root, **TOP, data__sources__0__episodes=[1, 4])))
    assert some == {key: key for key in numbers(lengths) if key // 100 in (1, 4)}


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_embedded_images_follow_their_rows_through_a_shuffle(tmp_path, version):
    def embed(columns):
        cells = [
            {"bytes": videos.png(videos.numbered(int(state[0]))), "path": ""} for state in columns["observation.state"]
        ]
        if columns["episode_index"][0] == 1:
            cells[2], cells[3] = None, {"bytes": None, "path": "beside.png"}
        return {name: values[::-1] for name, values in (columns | {"observation.top": cells}).items()}

    root = datasets.lerobot(tmp_path / "bot", version=version, change=embed)
    videos.declare(root, "observation.top", "image")
    (root / "beside.png").write_bytes(videos.png(videos.numbered(103)))
    assert seen(resolve(policy_job(root, **TOP))) == numbers((5, 7, 4)) | {102: None}


def test_rows_cut_from_a_whole_video_and_a_video_cut_short(tmp_path):
    root = datasets.lerobot(tmp_path / "bot", (6, 6), change=lambda columns: {k: v[1::2] for k, v in columns.items()})
    videos.filmed(root, (6, 4))
    assert seen(resolve(policy_job(root, **TOP))) == {1: 1, 3: 3, 5: 5, 101: 101, 103: 103, 105: None}


def test_robots_with_different_cameras_missing_video_and_none(tmp_path):
    one = videos.filmed(tmp_path / "one")
    videos.video_file(one, 1).unlink()
    videos.write_video(videos.video_file(one, 2, "wrist"), [np.zeros((64, 64, 3), np.uint8)] * 4)
    videos.declare(one, "wrist")
    two, blind = videos.filmed(tmp_path / "two", key="side", robot="two"), datasets.lerobot(tmp_path / "c", robot="c")
    job = policy_job(one, two, blind, data__sources__1__cameras="side", train__steps=20, **TOP)
    job.data.sources[0].cameras.append("wrist")
    resolved, whole = resolve(job), numbers((5, 7, 4))
    assert seen(resolved) == {key: None if key // 100 == 1 else key for key in whole}
    assert seen(resolved, 0, 1) == whole and seen(resolved, 1, 1) == seen(resolved, 0, 2) == dict.fromkeys(whole)
    assert {
        "one, observation.images.top: 7 of 16 frames are missing, and are masked.",
        "one, wrist: 4 of 16 frames are black.",
    } <= {*resolved.mixture.warnings}
    run_engine(job, tmp_path / "run", 2)
    assert lines(tmp_path / "run/metrics.jsonl")[-1]["train/updates"] == 20


def test_decoding_happens_once_and_goes_on_where_it_was_stopped(tmp_path, monkeypatch):
    monkeypatch.setattr("raytrain_app.data.robot.cameras._PART_FRAMES", 5)
    job, told, ran = policy_job(videos.filmed(tmp_path / "bot", (5,) * 4), **TOP), [], []

    def stopped(pieces, local):
        for piece in pieces:
            if len(ran) == 4:  # the rows, and three of the four parts
                raise KeyboardInterrupt
            ran.append(piece)
            yield piece()

    with pytest.raises(KeyboardInterrupt):
        JobResolver(job).prepare(stopped)
    resolver = JobResolver(job)
    resolver.prepare(run_in_process, told.append)
    assert told == [f"Decoding bot, observation.images.top: {share}%" for share in (75, 100)]
    assert seen(resolver.resolve()) == numbers((5,) * 4) and not list(tmp_path.glob("runs/.cache/.parts/*"))
    stored = resolver.resolve().mixture.sources[0].cameras["observation.images.top"].arrays["jpeg[]"]
    assert stored.nbytes < 20 * 48 * 48 * 3 / 3
    JobResolver(job).prepare(lambda pieces, local: pytest.fail("it was prepared again"))


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda root: [file.unlink() for file in root.rglob("*.mp4")], "declared, but has no files"),
        (lambda root: videos.video_file(root, 1).write_bytes(b"not a video" * 99), "000001.mp4 cannot be decoded"),
        (lambda root: videos.video_file(root, 1).write_bytes(b"version https://git-lfs.x"), "git lfs pull"),
        (
            lambda root: videos.video_file(root, 1).write_text("ffconcat version 1.0\nfile episode_000000.mp4\n"),
            "cannot be decoded",
        ),
        (lambda root: videos.declare(root, "other.top"), "no one camera called top"),
        (lambda root: videos.declare(root, "x", video_path="../{video_key}.mp4"), "no path inside the dataset"),
        (lambda root: videos.declare(root, "x", video_path="/{video_key}.mp4"), "no path inside the dataset"),
        (lambda root: videos.declare(root, "x", video_path=None), "missing or wrong field"),
    ],
)
def test_a_bad_camera_is_named(tmp_path, spoil, words):
    spoil(root := videos.filmed(tmp_path / "bot"))
    with pytest.raises(JobError, match=words):
        resolve(policy_job(root, **TOP))


def test_neither_a_cameras_name_nor_an_images_path_can_leave_the_dataset(tmp_path):
    cell = {"bytes": None, "path": "../outside.png"}
    root = datasets.lerobot(tmp_path / "bot", change=lambda c: c | {"top": [cell] * len(c["action"])})
    (tmp_path / "outside.png").write_bytes(videos.png(videos.numbered(1)))
    videos.declare(root, "top", "image")
    videos.declare(root, "../../x", video_path="videos/{video_key}.mp4")
    for camera in ("top", "../../x"):
        with pytest.raises(JobError, match="no path inside the dataset"):
            resolve(policy_job(root, data__sources__0__cameras=[camera]))


def test_real_av1_and_h264_train_where_some_are_missing(robots, tmp_path):
    sources = [
        {"path": robots / "dobot_cr5", "cameras": ["top"], "episodes": [0, 5]},
        {"path": robots / "gr1_arms", "cameras": ["ego_view"], "episodes": [0, 1]},
    ]
    job = policy_job(robots, data__sources=sources, run__storage=str(tmp_path), task__image_size=32)
    dobot, gr1 = (next(iter(member.cameras.values())) for member in resolve(job).mixture.sources)
    assert (dobot.total("present"), gr1.total("present"), gr1.rows) == (197, 886, 886) and dobot.rows > 197
    run_engine(job, tmp_path / "run")
    assert lines(tmp_path / "run/metrics.jsonl")[-1]["train/updates"] == 10
