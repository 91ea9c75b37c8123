"""Placing work on nodes."""

import ray


def this_node() -> dict[str, str]:
    """A label selector. Nodes are told apart by id, since several may share an address."""
    return {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
