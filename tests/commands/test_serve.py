"""`raytrain serve`, through a client that is written here from openpi's protocol."""

import io
import json
import pickle
import re
import threading
import urllib.request
from contextlib import contextmanager
from unittest import mock

import msgpack
import numpy as np
import pytest
from PIL import Image
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from raytrain_app.commands.serving.observations import KeyChoices, ObservationReader
from raytrain_app.commands.serving.server import PolicyService, open_server, serve_forever
from raytrain_app.errors import JobError
from raytrain_app.telemetry.console import Console
from tests.support import datasets, videos
from tests.support.commands import Command
from tests.tasks.policy.robots import train_policy

STATE = np.array([101.0, 101.1, 101.2], np.float32)
TOP, WRIST = np.random.default_rng(0).integers(1, 256, (2, 48, 64, 3), np.uint8)
OBSERVATION = {"observation/state": STATE, "observation/image": TOP, "observation/wrist_image": WRIST, "seed": 3}


@pytest.fixture(scope="module")
def policy(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    root = folder / "bot"
    for camera in ("top", "wrist"):
        videos.filmed(root, key=f"observation.images.{camera}")
    info = json.loads((root / "meta/info.json").read_text())
    info["features"]["observation.images.top"]["shape"] = [48, 64, 3]
    info["features"]["observation.images.wrist"]["shape"] = [3, 48, 64]
    (root / "meta/info.json").write_text(json.dumps(info))
    sources = [{"path": str(root), "cameras": ["top", "wrist"]}]
    return train_policy(folder, root, data__sources=sources, task__image_size=16, train__steps=8, train__batch_size=8)


def encode(array):
    return {b"__ndarray__": True, b"data": array.tobytes(), b"dtype": array.dtype.str, b"shape": array.shape}


def ask(url, message, **options):
    """Returns the actions, or the text of an error."""
    frame = message if isinstance(message, bytes | str) else msgpack.packb(message, default=encode)
    with connect(url, compression=None, proxy=None, **options) as connection:
        assert msgpack.unpackb(connection.recv(30))["horizon"] == 4
        connection.send(frame)
        reply = connection.recv(30)
        if isinstance(reply, str):
            with pytest.raises(ConnectionClosed, match="1011"):
                connection.recv(30)
            return reply
    answer = msgpack.unpackb(reply)
    assert answer["server_timing"]["infer_ms"] > 0
    actions = answer["actions"]
    return np.frombuffer(actions[b"data"], actions[b"dtype"]).reshape(actions[b"shape"])


@contextmanager
def serving(policy, api_key=None, embodiment=None, **choices):
    service = PolicyService(policy, embodiment=embodiment, choices=KeyChoices(**choices))
    console = Console(io.StringIO())
    with open_server(service, host="127.0.0.1", port=0, api_key=api_key, max_message_mb=1, console=console) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"ws://127.0.0.1:{server.socket.getsockname()[1]}"


@pytest.fixture(scope="module")
def url(policy):
    with serving(policy) as url:
        yield url


def predicted(policy, top=TOP, wrist=WRIST):
    return policy.predict(embodiment="bot", state=STATE, images={"top": top, "wrist": wrist}, seed=3)


def test_the_usual_keys_give_the_actions_of_predict(policy, url):
    assert not np.array_equal(predicted(policy), predicted(policy, top=WRIST, wrist=TOP))
    np.testing.assert_array_equal(ask(url, OBSERVATION), predicted(policy))


def test_cameras_may_be_named_in_a_map_and_have_their_channels_first(policy, url):
    images = {"top": TOP.transpose(2, 0, 1), "wrist": WRIST.transpose(2, 0, 1)}
    np.testing.assert_array_equal(ask(url, {"state": STATE, "images": images, "seed": 3}), predicted(policy))


def test_a_client_s_padding_is_removed_and_a_squeezed_frame_is_left_whole(policy, url):
    scaled = np.asarray(Image.fromarray(TOP).resize((224, 168)))
    padded = np.pad(scaled, [(28, 28), (0, 0), (0, 0)])
    squeezed = np.asarray(Image.fromarray(TOP).resize((224, 224)))

    actions = ask(url, OBSERVATION | {"observation/image": padded, "observation/wrist_image": padded})
    np.testing.assert_array_equal(actions, predicted(policy, top=scaled, wrist=scaled))
    actions = ask(url, OBSERVATION | {"observation/image": squeezed})
    np.testing.assert_array_equal(actions, predicted(policy, top=squeezed))


def test_a_stack_of_frames_is_a_camera_s_history(policy):
    reader = ObservationReader(policy.task.data.robots["bot"], KeyChoices(), image_history=2)

    inputs = reader.read(OBSERVATION | {"observation/image": np.stack([WRIST, TOP])})

    steps = [*inputs["image_history"], inputs["images"]]
    np.testing.assert_array_equal([step["observation.images.top"] for step in steps], [WRIST, WRIST, TOP])
    np.testing.assert_array_equal([step["observation.images.wrist"] for step in steps], [WRIST] * 3)


def test_other_keys_can_be_chosen(policy):
    gripper = {b"__npgeneric__": True, b"data": float(STATE[2]), b"dtype": "<f4"}
    observation = {"joints": STATE[:2], "gripper": gripper, "outside": TOP, "observation/wrist": WRIST, "seed": 3}
    with serving(policy, state=["joints", "gripper"], cameras={"top": "outside"}) as url:
        np.testing.assert_array_equal(ask(url, observation), predicted(policy))
    with pytest.raises(JobError, match="no camera side"), serving(policy, cameras={"side": "outside"}):
        pass


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("observation/state", STATE[:2]),
        ("observation/state", np.stack([STATE] * 3)),
        ("observation/state", STATE * np.nan),
        ("observation/state", "left"),
        ("observation/state", encode(STATE) | {b"dtype": "|O", b"data": pickle.dumps(STATE)}),
        ("observation/state", encode(STATE) | {b"shape": [2**40]}),
        ("observation/state", encode(STATE) | {b"dtype": "f4,("}),
        ("observation/state", {b"__ndarray__": True}),
        ("observation/image", TOP / 255),
        ("observation/image", [1, 2]),
        ("observation/wrist_image", WRIST[..., 0]),
        ("observation/history", np.zeros((2, 5))),
        ("prompt", 7),
        ("seed", "seven"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_malformed_value_is_named_and_the_server_lives_on(policy, url, key, value):
    assert ask(url, OBSERVATION | {key: value}).startswith(key)
    np.testing.assert_array_equal(ask(url, OBSERVATION), predicted(policy))


@pytest.mark.parametrize("key", ["observation/state", "observation/image", "observation/wrist_image"])
def test_a_missing_key_is_named(url, key):
    error = ask(url, {name: value for name, value in OBSERVATION.items() if name != key})
    assert key in error.partition("Its keys are")[0]


@pytest.mark.parametrize("frame", ["{}", b"", b"\xc1", msgpack.packb([1]), pickle.dumps(OBSERVATION)], ids=range(5))
def test_a_message_that_is_no_msgpack_map_is_refused(url, frame):
    assert ask(url, frame).startswith("The message")


def test_a_message_has_a_size_limit(url):
    with pytest.raises(ConnectionClosed, match="1009"):
        ask(url, OBSERVATION | {"observation/image": np.zeros((600, 600, 3), np.uint8)})
    assert ask(url, OBSERVATION).shape == (4, 2)


def test_an_api_key_is_checked_for_all_but_the_health_check(policy):
    with serving(policy, api_key="open sesame") as url:
        for headers in ({}, {"Authorization": "Api-Key open"}):
            with pytest.raises(InvalidStatus, match="401"):
                ask(url, OBSERVATION, additional_headers=headers)
        assert ask(url, OBSERVATION, additional_headers={"Authorization": "Api-Key open sesame"}).shape == (4, 2)
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        assert opener.open(url.replace("ws", "http") + "/healthz", timeout=30).status == 200


def test_one_of_several_robots_is_chosen_by_the_client_or_the_server(tmp_path):
    roots = [datasets.lerobot(tmp_path / "one", robot="one"), datasets.lerobot(tmp_path / "two", robot="two", action=3)]
    policy = train_policy(tmp_path, *roots, train__steps=2)
    expected = policy.predict(embodiment="two", state=STATE, seed=0)
    observation = {"state": STATE, "seed": 0}

    with serving(policy) as url:
        assert "Give the embodiment: one, two" in ask(url, observation)
        np.testing.assert_array_equal(ask(url, observation | {"embodiment": "two"}), expected)
    with serving(policy, embodiment="two") as url:
        np.testing.assert_array_equal(ask(url, observation), expected)
        assert "drives only two" in ask(url, observation | {"embodiment": "one"})


@pytest.mark.slow
def test_the_command_listens_on_loopback(policy, tmp_path):
    with Command(tmp_path, "serve", policy.folder, "--port=0", "--device=cpu") as command:
        command.until("Serving bot at")
        (url,) = re.findall(r"ws://127\.0\.0\.1:\d+", command.output)
        np.testing.assert_array_equal(ask(url, OBSERVATION | {"prompt": "dance"}), predicted(policy))
        command.until("warning: bot was not trained on the instruction 'dance'")
        assert "Anyone" not in command.output


@pytest.mark.parametrize("has_api_key", [False, True])
def test_it_warns_of_an_open_address_without_a_key(policy, has_api_key):
    server = mock.MagicMock()
    server.socket.getsockname.return_value = ("0.0.0.0", 8000)
    output = io.StringIO()
    service = PolicyService(policy, embodiment=None, choices=KeyChoices())
    serve_forever(server, service, has_api_key=has_api_key, console=Console(output))
    assert ("warning: Anyone who can reach 0.0.0.0" in output.getvalue()) != has_api_key
