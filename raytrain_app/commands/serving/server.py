"""Accepts robot clients' connections, and answers each observation with a chunk of actions."""

import hmac
import ipaddress
import logging
import socket
import threading
import time
import warnings
from contextlib import suppress
from http import HTTPStatus
from typing import Any

from raytrain_app.commands.serving import messages
from raytrain_app.commands.serving.observations import KeyChoices, ObservationReader, short_name
from raytrain_app.errors import JobError, format_list
from raytrain_app.inference import Trained
from raytrain_app.integrations.extras import import_extra
from raytrain_app.tasks.policy.controller import choose_embodiment, chunk_layout, require_finite_actions
from raytrain_app.telemetry.console import Console

_MIB = 2**20
# openpi's server closes a connection with this code after any error.
_INTERNAL_ERROR = 1011
_MAX_ERROR_CHARS = 1000


class PolicyService:
    """Answers observations. It keeps nothing between them, because the protocol does not say when an episode ends."""

    def __init__(self, trained: Trained, *, embodiment: str | None, choices: KeyChoices) -> None:
        self._trained = trained
        self._layout = chunk_layout(trained.task)
        self._embodiment = None if embodiment is None else choose_embodiment(trained.task, embodiment)
        robots = trained.task.data.robots
        self._robots = {name: robot for name, robot in robots.items() if self._embodiment in (None, name)}
        self._readers = {
            name: ObservationReader(robot, choices, self._layout.image_history) for name, robot in self._robots.items()
        }
        cameras = dict.fromkeys(camera for robot in self._robots.values() for camera in robot.cameras)
        for name in choices.cameras:
            if name not in (*cameras, *map(short_name, cameras)):
                raise JobError(f"--camera: the policy has no camera {name}. Its cameras: {format_list(cameras)}.")
        # Each connection has a thread, and a model need not be safe to call from two.
        self._lock = threading.Lock()

    def metadata(self) -> dict[str, Any]:
        """Returns the message that a client gets first."""
        robots = {}
        for name, robot in self._robots.items():
            robots[name] = {
                "state_width": robot.state.width,
                "action_width": robot.action.width,
                "state_names": robot.state_names,
                "action_names": robot.action_names,
                "hz": robot.hz,
                "camera_keys": self._readers[name].camera_keys,
            }
        layout = self._layout
        return {
            "horizon": layout.horizon,
            "history": layout.history,
            "image_history": layout.image_history,
            "embodiments": robots,
        }

    def doubts(self) -> list[str]:
        doubts = []
        if self._layout.history:
            doubts.append(
                f"The policy was trained with {self._layout.history} earlier states. Unless a client sends them as "
                "observation/history, the policy takes the robot to be at rest."
            )
        if self._layout.image_history:
            doubts.append(
                f"The policy was trained with {self._layout.image_history} earlier frames of each camera. Unless a "
                "client sends its frames as [steps, height, width, 3], the policy takes the scene to be at rest."
            )
        if any(camera not in robot.frame_sizes for robot in self._robots.values() for camera in robot.cameras):
            doubts.append(
                "This run does not record the size of every camera's frames, so a client's padding cannot be removed. "
                "Send frames without padding."
            )
        return doubts

    def answer(self, frame: bytes | str) -> bytes:
        """Raises JobError for a message that it cannot answer."""
        observation = messages.unpack(frame)
        requested = observation.get("embodiment", self._embodiment)
        embodiment = choose_embodiment(self._trained.task, requested)
        if embodiment not in self._readers:
            raise JobError(f"The embodiment is {embodiment}, and this server drives only {self._embodiment}.")
        inputs = self._readers[embodiment].read(observation)
        with self._lock:
            start = time.perf_counter()
            actions = require_finite_actions(self._trained.predict(embodiment=embodiment, **inputs))
            infer_ms = 1000 * (time.perf_counter() - start)
        return messages.pack({"actions": actions, "server_timing": {"infer_ms": infer_ms}})


def open_server(
    service: PolicyService, *, host: str, port: int, api_key: str | None, max_message_mb: int, console: Console
) -> Any:
    """Listens, and returns a server of the websockets library. It answers once its `serve_forever` is called."""
    import_extra("websockets", needed_by="raytrain serve")
    from websockets.exceptions import ConnectionClosed
    from websockets.sync.server import serve

    def check_request(connection: Any, request: Any) -> Any:
        if request.path == "/healthz":
            return connection.respond(HTTPStatus.OK, "OK\n")
        if api_key and not _has_key(request.headers.get_all("Authorization"), api_key):
            return connection.respond(HTTPStatus.UNAUTHORIZED, "Send the header `Authorization: Api-Key KEY`.\n")
        return None

    def converse(connection: Any) -> None:
        with suppress(ConnectionClosed):
            connection.send(messages.pack(service.metadata()))
            for frame in connection:
                try:
                    reply = service.answer(frame)
                except Exception as error:
                    text = _describe(error)
                    console.warn(f"Refused a message from {connection.remote_address[0]}: {text}")
                    connection.send(text)
                    connection.close(_INTERNAL_ERROR)
                    return
                connection.send(reply)

    # The library would print a traceback for each probe that is not a WebSocket's handshake.
    logger = logging.getLogger(__name__)
    logger.setLevel(logging.CRITICAL)
    return serve(
        converse,
        sock=_listen(host, port),
        process_request=check_request,
        compression=None,
        max_size=max_message_mb * _MIB,
        # A client that is busy moving its robot may not answer a ping in time.
        ping_timeout=None,
        logger=logger,
    )


def serve_forever(server: Any, service: PolicyService, *, has_api_key: bool, console: Console) -> None:
    """Announces the server, and answers until the process is interrupted."""
    host, port, *_ = server.socket.getsockname()
    if not has_api_key and not ipaddress.ip_address(host).is_loopback:
        console.warn(f"Anyone who can reach {host} can use this policy. Set --api-key, or RAYTRAIN_API_KEY.")
    for doubt in service.doubts():
        console.warn(doubt)
    address = f"[{host}]" if ":" in host else host
    console.info(f"Serving {format_list(service.metadata()['embodiments'])} at ws://{address}:{port}")
    with server, warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: console.warn_once(str(message))
        server.serve_forever()


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family)
    except OSError as error:
        raise JobError(f"Cannot listen on {host}, port {port}: {error}. Change --host or --port.") from None


def _has_key(headers: list[str], api_key: str) -> bool:
    expected = f"Api-Key {api_key}".encode()
    return any(hmac.compare_digest(header.encode(errors="surrogateescape"), expected) for header in headers)


def _describe(error: Exception) -> str:
    text = str(error) if isinstance(error, JobError) else f"The policy raised {type(error).__name__}: {error}"
    return text[:_MAX_ERROR_CHARS]
