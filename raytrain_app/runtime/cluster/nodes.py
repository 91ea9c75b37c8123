"""Where things run. Nodes are told apart by id, since several may share an address."""

import socket
from dataclasses import dataclass

import ray


@dataclass(frozen=True)
class WorkerLocation:
    rank: int
    node_id: str
    node: str  # its name in metrics
    gpu: str | None  # a UUID

    @classmethod
    def here(cls, rank: int, gpu: str | None) -> "WorkerLocation":
        node_id = ray.get_runtime_context().get_node_id()
        return cls(rank, node_id, f"{socket.gethostname()}-{node_id[:6]}", gpu)


def on_node(node_id: str) -> dict[str, str]:
    """A label selector."""
    return {"ray.io/node-id": node_id}


def this_node() -> dict[str, str]:
    return on_node(ray.get_runtime_context().get_node_id())
