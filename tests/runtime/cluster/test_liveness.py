"""Tests the watch on plain sockets. test_hosts.py has a real raylet, and a node whose packets vanish."""

import socket
import threading
from contextlib import ExitStack, closing, suppress

import pytest

from raytrain_app.runtime.cluster.liveness import REFUSING, SILENT, NodeWatch
from tests.support.commands import wait_until


class Raylet:
    """It starts as a frozen process, for which the kernel accepts connections. `thaw` makes it answer them."""

    def __init__(self, greeting=b"settings"):
        self._greeting = greeting
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = self._listener.getsockname()

    def thaw(self):
        threading.Thread(target=self._serve, daemon=True).start()

    def die(self):
        self._listener.shutdown(socket.SHUT_RDWR)

    def close(self):
        with suppress(OSError):
            self.die()
        self._listener.close()

    def _serve(self):
        with suppress(OSError):
            while True:
                connection, _ = self._listener.accept()
                with connection, suppress(OSError):
                    connection.sendall(self._greeting)


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def watch(stack):
    return stack.enter_context(closing(NodeWatch(interval_s=0.02)))


# A raylet with TLS closes the connection without a greeting.
@pytest.mark.parametrize("greeting", [b"settings", b""])
def test_only_a_node_that_is_frozen_or_dead_is_lost_and_it_can_come_back(stack, watch, greeting):
    healthy = stack.enter_context(closing(Raylet(greeting)))
    ailing = stack.enter_context(closing(Raylet(greeting)))
    healthy.thaw()
    watch.watch({"healthy": healthy.address, "ailing": ailing.address})
    assert not watch.answers("ailing")
    assert not watch.answers("unknown")

    wait_until(lambda: watch.lost_nodes() == {"ailing": SILENT} and watch.answers("healthy"))
    ailing.thaw()
    wait_until(lambda: watch.lost_nodes() == {} and watch.answers("ailing"))
    ailing.die()
    wait_until(lambda: watch.lost_nodes() == {"ailing": REFUSING})
    assert not watch.answers("ailing")


def test_a_new_list_of_nodes_keeps_what_is_known_and_forgets_the_nodes_that_have_gone(stack, watch):
    frozen = stack.enter_context(closing(Raylet()))
    newcomer = stack.enter_context(closing(Raylet()))
    newcomer.thaw()
    watch.watch({"frozen": frozen.address})
    wait_until(watch.lost_nodes)

    watch.watch({"frozen": frozen.address, "newcomer": newcomer.address})
    assert watch.lost_nodes()["frozen"] == SILENT
    wait_until(lambda: watch.answers("newcomer"))
    watch.watch({"newcomer": newcomer.address})
    assert "frozen" not in watch.lost_nodes()

    watch.close()
    assert "node-watch" not in [thread.name for thread in threading.enumerate()]
