"""LeRobot folders whose metadata, videos or pictures cannot be taken at face value."""

import io
import json
import pickle
import shutil
from dataclasses import replace

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image, ImageOps

from raytrain_app.core.spec import DataSpec
from raytrain_app.data.formats import video
from raytrain_app.data.prepare import run_in_process
from raytrain_app.data.robot.cameras import load_frames
from raytrain_app.errors import JobError
from raytrain_app.job.resolver import JobResolver, resolve
from raytrain_app.tasks.policy.request import PredictRequest
from raytrain_app.utils import image_ops
from raytrain_app.utils.image_changes import Change
from raytrain_app.utils.storage import Location
from tests.data.support import prepare_store
from tests.support import datasets, faulty_robots, videos
from tests.support.faulty_robots import CAMERA, LENGTHS, Case, data_file, edit_info, edit_list
from tests.support.jobs import policy_job

pytestmark = pytest.mark.slow

IMAGE_SIZE = 48


def resolve_camera(root):
    return resolve(policy_job(root, data__sources__0__cameras=["top"], task__image_size=IMAGE_SIZE))


def stored_pictures(resolved):
    """Returns each row's picture, or None where it is masked."""
    store = resolved.mixture.sources[0].cameras[CAMERA]
    images = np.zeros((store.rows, 3, IMAGE_SIZE, IMAGE_SIZE), np.uint8)
    is_present = load_frames(store, np.arange(store.rows), [Change()] * store.rows, out=images)
    return [image if present else None for image, present in zip(images, is_present, strict=True)]


def numbers_shown(resolved):
    return [None if image is None else videos.number_in(image) for image in stored_pictures(resolved)]


def assert_notes(resolved, case):
    """The source in these tests is called `odd`."""
    warnings = [warning for warning in resolved.warnings if warning.startswith("odd")]
    for expected in case.warnings:
        assert any(expected in warning for warning in warnings), warnings
    for warning in warnings:
        assert any(expected in warning for expected in case.warnings), warning
    assert any(note.is_correction for note in resolved.notes) == case.is_corrected


@pytest.mark.parametrize("name", faulty_robots.STALE_INDEXES)
def test_rows_are_found_whatever_the_index_says(tmp_path, name):
    case = faulty_robots.STALE_INDEXES[name]
    job = policy_job(case.write(tmp_path / "odd"))
    resolved = resolve(job)
    (source,) = resolved.mixture.sources
    assert source.store.manifest == prepare_store(datasets.lerobot(tmp_path / "plain", LENGTHS)).manifest
    assert source.hz == 10
    assert_notes(resolved, case)
    assert resolve(job).notes == resolved.notes


def test_a_missing_file_is_still_named_and_its_episodes_can_be_left_out(tmp_path):
    root = datasets.lerobot(tmp_path / "odd", LENGTHS, "v3.0")
    data_file(root, 1).unlink()
    with pytest.raises(JobError, match=r"file-001.parquet is missing.*Episodes 2, 3 cannot be read"):
        prepare_store(root)
    assert prepare_store(root, data__sources__0__episodes=[0, 4]).rows == 8


def test_the_lost_half_of_an_episode_is_named(tmp_path):
    root = datasets.lerobot(tmp_path / "odd", LENGTHS, "v3.0")
    pq.write_table(pq.read_table(data_file(root, 0))[:8], data_file(root, 0))
    assert_notes(resolve(policy_job(root)), Case(None, ("Episodes 1 have fewer rows",)))


def test_unlisted_episodes_are_named_and_used_only_on_request(tmp_path):
    root = datasets.lerobot(tmp_path / "odd", LENGTHS, "v3.0")
    whole_manifest = prepare_store(root).manifest
    pq.write_table(pq.read_table(root / faulty_robots.EPISODE_LIST)[:3], root / faulty_robots.EPISODE_LIST)
    resolved = resolve(policy_job(root))
    assert resolved.mixture.sources[0].store.rows == sum(LENGTHS[:3])
    assert_notes(resolved, Case(None, ("Episodes 3, 4 are in the data files but not in the list",)))
    assert prepare_store(root, data__sources__0__episodes=[0, 1, 2, 3, 4]).manifest == whole_manifest
    with pytest.raises(JobError, match="has no episode 5"):
        prepare_store(root, data__sources__0__episodes=[5])


@pytest.mark.parametrize(
    ("table", "setting", "expected_texts", "warnings"),
    [
        ({1: "push", 0: "Lift."}, "auto", ["Lift.", "push"], ()),
        ({0: "push", 1: "lift"}, "auto", ["push", "lift"], ("is not one that its episode lists",)),
        ({0: "push", 1: "lift"}, "task_index", ["push", "lift"], ()),
        ({0: "push", 1: "lift"}, "episode", ["lift", "push"], ()),
        ({0: "lift"}, "auto", ["lift", "push"], ("has no instruction in the table",)),
    ],
)
def test_a_stale_table_of_tasks_is_named(tmp_path, table, setting, expected_texts, warnings):
    root = datasets.lerobot(tmp_path / "odd", (3, 3), "v3.0", change=lambda c: c | {"task_index": c["episode_index"]})
    edit_list(root, tasks=[["lift"], ["push"]])
    datasets.write_parquet(root / "meta/tasks.parquet", {"task_index": list(table), "task": list(table.values())})
    resolved = resolve(policy_job(root, data__sources__0__instructions=setting))
    (source,) = resolved.mixture.sources
    assert [source.texts[code] for code in source.store.arrays["#text"][::3]] == expected_texts
    assert_notes(resolved, Case(None, warnings))


@pytest.mark.parametrize("value", [None, 1e300, [[1]]])
def test_a_wrong_field_is_read_or_refused_without_a_traceback(tmp_path, value):
    clean = faulty_robots.joined_videos(counts=(2, 2, 2), rows=2)(tmp_path / "clean")
    info_fields = list(json.loads((clean / "meta/info.json").read_text()))
    list_columns = pq.read_schema(clean / faulty_robots.EPISODE_LIST).names
    for position, name in enumerate([*info_fields, *list_columns, "tasks"]):
        root = shutil.copytree(clean, tmp_path / str(position))
        if name in info_fields:
            edit_info(root, **{name: value})
        else:
            edit_list(root, **{name: pa.array([value] * 3)})
        try:
            assert numbers_shown(resolve_camera(root)) == [0, 1, 100, 101, 200, 201], name
        except JobError as error:
            assert str(root) in str(error) or CAMERA in str(error), name


@pytest.mark.parametrize("name", faulty_robots.VIDEOS)
def test_a_row_gets_the_frame_of_its_time_or_none(tmp_path, name):
    case = faulty_robots.VIDEOS[name]
    resolved = resolve_camera(case.write(tmp_path / "odd"))
    episode_count = len(resolved.mixture.sources[0].store.episode_starts) - 1
    expected = [None if n is None else 100 * episode + n for episode in range(episode_count) for n in case.frames]
    assert numbers_shown(resolved) == expected
    assert_notes(resolved, case)


def test_a_correction_lets_the_cameras_of_a_released_run_differ(tmp_path):
    root = faulty_robots.VIDEOS["inclusive end"].write(tmp_path / "odd")
    resolver = JobResolver(policy_job(root, data__sources__0__cameras=["top"]))
    # Ray Data runs the tasks in other processes.
    resolver.prepare(lambda tasks, local: run_in_process(pickle.loads(pickle.dumps(tasks))))
    assert "data.sources.0.cameras" in resolver.identity().corrected_keys
    (warning,) = replace(resolver.resolve(), resumes_version_1=True).warnings
    assert warning.startswith("Changed since this run began")
    assert "3 rows, starting with episode 0 frame 9" in warning


def test_an_episode_that_is_left_out_lends_no_frame(tmp_path):
    root = faulty_robots.joined_videos(counts=(9, 10, 10))(tmp_path / "odd")
    job = policy_job(root, data__sources__0__cameras=["top"], data__sources__0__episodes=[0], task__image_size=48)
    assert numbers_shown(resolve(job)) == [*range(9), None]


def test_float32_times_late_in_a_long_video(tmp_path):
    first_ticks = [0, 300_000, 300_010]
    starts = np.float32(first_ticks) / 30
    root = faulty_robots.joined_videos(fps=30, from_timestamp=starts, to_timestamp=starts + np.float32(1 / 3))(
        tmp_path / "odd"
    )
    numbers = [100 * episode + frame for episode in range(3) for frame in range(10)]
    ticks = [first + frame for first in first_ticks for frame in range(10)]
    videos.write_video(next(root.rglob("*.mp4")), [videos.numbered(number) for number in numbers], fps=30, ticks=ticks)
    resolved = resolve_camera(root)
    assert numbers_shown(resolved) == numbers
    assert_notes(resolved, Case(None))


@pytest.mark.parametrize("name", faulty_robots.PICTURES)
def test_embedded_pictures_come_out_upright_and_in_colour(tmp_path, name):
    case = faulty_robots.PICTURES[name]
    resolved = resolve_camera(case.write(tmp_path / "odd"))
    assert numbers_shown(resolved) == [0, 1, 100, 101]
    assert_notes(resolved, case)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_exif_orientation_is_read_as_pillow_reads_it(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = faulty_robots.encoded(Image.fromarray(videos.numbered(5)), exif=exif)["bytes"]
    image = Image.open(io.BytesIO(data))
    np.testing.assert_array_equal(image_ops.upright(image), ImageOps.exif_transpose(image))


def test_predict_turns_a_picture_only_if_training_did(tmp_path):
    resolved = resolve_camera(faulty_robots.PICTURES["EXIF"].write(tmp_path / "odd"))
    image = Image.open(io.BytesIO(faulty_robots.on_its_side(tmp_path, 101, videos.numbered(101))["bytes"]))

    def prepared(spec, picture):
        request = PredictRequest(spec, "bot", state=np.zeros(3))
        arguments = {"history": None, "actions": None, "states": None, "seed": 0}
        return request.to_batch(resolved.mixture.layout, images=picture, **arguments).inputs["images"][0, 0]

    spec = resolved.mixture.spec
    released_spec = type(spec).model_validate(spec.model_dump(exclude={"upright_cameras"}))
    assert videos.number_in(prepared(spec, image)) == 101
    np.testing.assert_array_equal(prepared(released_spec, image), prepared(spec, np.asarray(image)))


@pytest.mark.parametrize("name", faulty_robots.DEPTHS)
def test_depth_is_refused(tmp_path, name):
    with pytest.raises(JobError, match=r"holds depth.*out of `cameras`"):
        resolve_camera(faulty_robots.DEPTHS[name](tmp_path / "odd"))


def test_only_a_released_run_goes_on_with_its_depth_camera(tmp_path):
    root = faulty_robots.DEPTHS["16-bit PNG"](tmp_path / "odd")
    stored = resolve(policy_job(root)).mixture.spec.model_dump()
    stored["robots"]["bot"]["cameras"] = [CAMERA]
    resolver = JobResolver(policy_job(root, data__sources__0__cameras=["top"], task__image_size=IMAGE_SIZE))
    resolver.prepare(run_in_process)
    with pytest.raises(JobError, match="holds depth"):
        resolver.resolve(DataSpec.model_validate(stored))

    stored["robots"]["bot"]["held_by"] = None
    resumed = replace(resolver.resolve(DataSpec.model_validate(stored)), resumes_version_1=True)
    assert any("Changed since" in warning and "keeps the 8-bit frames" in warning for warning in resumed.warnings)
    resumed_again = resolver.resolve(resumed.mixture.spec)
    assert any("holds depth" in warning for warning in resumed_again.warnings)
    # Pillow's conversion clips every one of these depths.
    assert (np.stack(stored_pictures(resumed_again)) == 255).all()


def test_a_grey_video_of_10_bits_is_read_with_a_warning(tmp_path):
    resolved = resolve_camera(faulty_robots.deep_video(tmp_path / "odd", pixel_format="gray10le", codec="ffv1"))
    expected = np.asarray(Image.fromarray(videos.numbered(1)).convert("L"))
    assert stored_pictures(resolved)[0].mean() == pytest.approx(expected.mean(), abs=4)
    assert_notes(resolved, Case(None, ("grey with 10 bits",)))


def test_an_unknown_length_is_no_fault(tmp_path):
    root = datasets.lerobot(tmp_path / "odd", LENGTHS, "v3.0")
    edit_list(root, length=[-1] * len(LENGTHS))
    assert prepare_store(root).rows == sum(LENGTHS)


def test_a_changed_image_file_is_read_again(tmp_path):
    root = faulty_robots.PICTURES["name only"].write(tmp_path / "odd")
    resolve_camera(root)
    min(root.rglob("*.png")).write_bytes(videos.png(videos.numbered(77)))
    assert numbers_shown(resolve_camera(root)) == [77, 1, 100, 101]


@pytest.mark.parametrize("quarter_turns", [1, 2, 3])
def test_a_video_is_turned_as_a_player_shows_it(tmp_path, quarter_turns):
    root = videos.filmed(tmp_path / "odd", (3,))
    images = [np.rot90(videos.numbered(number), -quarter_turns).copy() for number in range(3)]
    path = videos.video_file(root, 0)
    videos.write_video(path, images)
    videos.set_rotation(path, quarter_turns)
    resolved = resolve_camera(root)
    assert numbers_shown(resolved) == [0, 1, 2]
    assert_notes(resolved, Case(None, ("turned upright",), is_corrected=True))


def test_decoding_leaves_no_thread_that_a_fork_would_lose(tmp_path):
    path = tmp_path / "clip.mp4"
    videos.write_video(path, [np.zeros((480, 640, 3), np.uint8)] * 3)
    threads_before = {thread.id for thread in psutil.Process().threads()}
    with video.open_video(Location.of(path)) as stream:
        frames = video.decode_frames(stream, start=0, end=1, is_depth_map=False)
        next(frames)
        assert {thread.id for thread in psutil.Process().threads()} <= threads_before


@pytest.mark.parametrize("colour_range", [0, videos.FULL_RANGE])
@pytest.mark.parametrize("pixel_format", ["yuv420p", "yuv420p10le"])
def test_a_videos_matrix_range_and_bit_depth_are_followed(tmp_path, pixel_format, colour_range):
    def tag_colours(stream):
        stream.codec_context.colorspace = videos.BT709
        stream.codec_context.color_range = colour_range

    root = videos.filmed(tmp_path / "odd", (2,))
    colour = (220, 30, 60)
    images = [np.full((64, 64, 3), colour, np.uint8)] * 2
    videos.write_video(videos.video_file(root, 0), images, pixel_format=pixel_format, set_up=tag_colours)
    resolved = resolve_camera(root)
    np.testing.assert_allclose(stored_pictures(resolved)[0].mean(axis=(1, 2)), colour, atol=4)
    assert_notes(resolved, Case(None))
