"""Chooses the network interface on which a worker meets the other ranks.

Left alone, gloo listens on the address of the hostname, which Debian and Ubuntu map to 127.0.1.1. NCCL takes the
first interface that it finds, which may be a VPN or a container bridge. Ray's node address is known to work.
"""

import os
import re
import socket
from contextlib import suppress
from pathlib import Path

import psutil
import ray

_GLOO_VARIABLE = "GLOO_SOCKET_IFNAME"
_NCCL_VARIABLE = "NCCL_SOCKET_IFNAME"
_ANY_PORT = 9


def use_node_interface() -> None:
    """Points gloo and NCCL at the interface of Ray's node address, unless the user chose an interface for them.

    A worker calls this before it forms a process group.
    """
    os.environ.update(interface_variables(ray.util.get_node_ip_address()))


def interface_variables(node_address: str) -> dict[str, str]:
    """Returns the environment variables to add on a node with this address."""
    address = _local_address(node_address)
    for interface, addresses in _addresses_by_interface().items():
        if address in addresses:
            return _variables(interface, address, first_address=addresses[0])
    return {}


def _variables(interface: str, address: str, first_address: str) -> dict[str, str]:
    variables = {}
    # Given an interface, gloo takes its first address. If that is another one, a hostname that is right serves better.
    hostname_is_better = address != first_address and _local_address(socket.gethostname()) == address
    if not os.environ.get(_GLOO_VARIABLE) and not hostname_is_better:
        variables[_GLOO_VARIABLE] = interface

    # Some routed networks put the node's address on the loopback interface, where NCCL would take 127.0.0.1.
    is_behind_loopback = first_address == "127.0.0.1" and address not in ("127.0.0.1", "::1")
    if not _has_nccl_interface() and not is_behind_loopback:
        # This limits NCCL's sockets only, and not InfiniBand or EFA. Without the "=", eth1 would also match eth10.
        # NCCL reads a colon as the start of a port, so an alias such as eth0:1 goes by its device's name.
        device, _, _ = interface.partition(":")
        variables[_NCCL_VARIABLE] = f"={device}"
    return variables


def _local_address(host: str) -> str | None:
    """Returns the address from which this machine would send to `host`, or None if it has no route there.

    For an address of this machine, that is an address on the same interface. It is 127.0.0.1 for all of 127.0.0.0/8.
    For an address that NAT gives this machine, it is on the interface that leads to the NAT.
    """
    try:
        family, kind, _, _, destination = socket.getaddrinfo(host, _ANY_PORT, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            # Connecting a UDP socket only looks up the route. It sends nothing.
            probe.connect(destination)
            return _without_scope(probe.getsockname()[0])
    except OSError:
        return None


def _addresses_by_interface() -> dict[str, list[str]]:
    """Returns each interface's IP addresses in the order in which gloo sees them, which is IPv4 first."""
    families = (socket.AF_INET, socket.AF_INET6)
    return {
        interface: [_without_scope(entry.address) for entry in entries if entry.family in families]
        for interface, entries in psutil.net_if_addrs().items()
    }


def _without_scope(address: str) -> str:
    return address.partition("%")[0]


def _has_nccl_interface() -> bool:
    """Says whether the user chose one, in the environment or in a file of NCCL's, which a variable would override."""
    if os.environ.get(_NCCL_VARIABLE):
        return True
    user_file = os.environ.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf")
    for file in (user_file, "/etc/nccl.conf"):
        with suppress(OSError):
            if re.search(rf"^{_NCCL_VARIABLE}=.", Path(file).read_text(errors="replace"), re.MULTILINE):
                return True
    return False
