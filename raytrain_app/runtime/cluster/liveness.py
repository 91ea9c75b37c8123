"""Lets the driver notice a lost node in seconds. Ray takes a minute to give up on a node whose packets just stop."""

import asyncio
import errno
import threading
from collections.abc import Mapping
from dataclasses import dataclass

PROBE_INTERVAL_S = 1.0
# A node is lost when it has answered none of this many probes in a row. Silence is counted in probes and not on a
# clock, so a pause of the driver itself counts as one probe, however long it lasts.
SILENT_PROBES = 8
SILENT = "its node stopped answering"
REFUSING = "its node refuses connections"

_RECENT_PROBES = 2
# These errors mean that the driver could not make a probe, which says nothing about the node.
_DRIVER_ERRORS = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)


@dataclass
class _Raylet:
    address: tuple[str, int]
    has_answered: bool = False
    probes_since_answer: int = 0
    # This stays set until the raylet answers.
    lost_reason: str | None = None


class NodeWatch:
    """Probes the raylets of some nodes from a background thread. No method but `close` waits for that thread."""

    def __init__(self, interval_s: float = PROBE_INTERVAL_S) -> None:
        self._interval_s = interval_s
        # `watch` replaces this dict and never changes it, so both threads can read it without a lock.
        self._raylets: dict[str, _Raylet] = {}
        self._is_closed = False
        self._has_changed = asyncio.Event()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._run, name="node-watch", daemon=True)
        self._thread.start()

    def watch(self, addresses: Mapping[str, tuple[str, int]]) -> None:
        """Sets the host and port of each node's raylet. What is known of a node that was already watched is kept."""
        raylets = {}
        for node_id, address in addresses.items():
            known = self._raylets.get(node_id)
            raylets[node_id] = known if known and known.address == address else _Raylet(address)
        self._raylets = raylets
        self._loop.call_soon_threadsafe(self._has_changed.set)

    def lost_nodes(self) -> dict[str, str]:
        """Returns the reason for each watched node that is lost. A node that answers again is no longer lost."""
        return {node_id: reason for node_id, raylet in self._raylets.items() if (reason := raylet.lost_reason)}

    def answers(self, node_id: str) -> bool:
        """Says whether a watched node has answered in the last two or three seconds, and has not refused since.

        A node that is falling silent fails this some seconds before it is lost.
        """
        raylet = self._raylets.get(node_id)
        if raylet is None or raylet.lost_reason:
            return False
        return raylet.has_answered and raylet.probes_since_answer <= _RECENT_PROBES

    def close(self) -> None:
        if not self._is_closed:
            self._loop.call_soon_threadsafe(self._stop)
            self._thread.join()

    def _stop(self) -> None:
        self._is_closed = True
        self._has_changed.set()

    def _run(self) -> None:
        # The runner cancels the tasks that are left, which closes their sockets.
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._follow_changes())

    async def _follow_changes(self) -> None:
        """Keeps one task running for each watched raylet."""
        previous: dict[str, _Raylet] = {}
        tasks: dict[str, asyncio.Task[None]] = {}
        while not self._is_closed:
            current = self._raylets
            for node_id, raylet in previous.items():
                if current.get(node_id) is not raylet:
                    tasks.pop(node_id).cancel()
            for node_id in current.keys() - tasks.keys():
                tasks[node_id] = asyncio.create_task(_keep_probing(current[node_id], self._interval_s))
            previous = current
            await self._has_changed.wait()
            self._has_changed.clear()


async def _keep_probing(raylet: _Raylet, interval_s: float) -> None:
    """Keeps at most two probes open: an old one that a slow raylet may still answer, and one that is always new.

    The new one finds a link that is back at once, while TCP would wait ever longer to resend the old one.
    """
    async with asyncio.TaskGroup() as group:
        while True:
            old_probe = group.create_task(_probe(raylet))
            await _wait_one_interval(raylet, interval_s)
            for _ in range(SILENT_PROBES - 1):
                if old_probe.done():
                    break
                new_probe = group.create_task(_probe(raylet))
                await _wait_one_interval(raylet, interval_s)
                new_probe.cancel()
            old_probe.cancel()


async def _wait_one_interval(raylet: _Raylet, interval_s: float) -> None:
    """Counts the probe that was just started, and gives the raylet up if that one goes unanswered too."""
    raylet.probes_since_answer += 1
    await asyncio.sleep(interval_s)
    if raylet.probes_since_answer >= SILENT_PROBES and not raylet.lost_reason:
        raylet.lost_reason = SILENT


async def _probe(raylet: _Raylet) -> None:
    try:
        await _wait_for_answer(*raylet.address)
    except ConnectionRefusedError:
        raylet.lost_reason = REFUSING
    except OSError as error:
        if error.errno in _DRIVER_ERRORS:
            raylet.probes_since_answer -= 1
    else:
        raylet.has_answered = True
        raylet.probes_since_answer = 0
        raylet.lost_reason = None


async def _wait_for_answer(host: str, port: int) -> None:
    """Returns once the process itself has reacted to a connection. The kernel accepts one even for a frozen process.

    The probe sends nothing and ends its side of the connection. A gRPC server then sends its HTTP/2 settings, or
    with TLS it closes the connection. It has no bad request to log, and no token is needed.
    """
    reader, writer = await asyncio.open_connection(host, port)
    try:
        writer.write_eof()
        await reader.read(1)
    except ConnectionResetError:
        # A reset counts as a close. If it came from a process that has died, the next probe is refused.
        pass
    finally:
        writer.transport.abort()
