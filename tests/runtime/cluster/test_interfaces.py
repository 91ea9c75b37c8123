import json
import sys

import pytest

from raytrain_app.runtime.cluster.interfaces import interface_variables
from tests.support.hosts import Hosts, reason_to_skip

GLOO = "GLOO_SOCKET_IFNAME"
NCCL = "NCCL_SOCKET_IFNAME"
# These give a host a container bridge, and an interface with an alias.
MORE_INTERFACES = """
ip link add docker0 up type veth peer name eth10
ip link set eth10 up
ip address add 198.51.100.1/25 dev docker0
ip address add 198.51.100.129/25 dev eth10
ip address add 203.0.113.1/25 dev eth10 label eth10:1
"""
PRINT_VARIABLES = f"""
import json, sys
from {interface_variables.__module__} import interface_variables
print(json.dumps({{address: interface_variables(address) for address in sys.argv[1:]}}))
"""


@pytest.mark.slow
def test_a_host_whose_name_resolves_to_loopback_gets_the_interface_of_its_node_address():
    if reason := reason_to_skip():
        pytest.skip(reason)
    with Hosts(1) as hosts:
        expected = {
            hosts.head.address: {GLOO: "eth0", NCCL: "=eth0"},
            "198.51.100.129": {GLOO: "eth10", NCCL: "=eth10"},
            "203.0.113.1": {GLOO: "eth10:1", NCCL: "=eth10"},
            "127.0.1.1": {GLOO: "lo", NCCL: "=lo"},
            # The host has no route to this address, so both libraries are left to their own choice.
            "203.0.113.130": {},
        }
        hosts.head.run("sh", "-e", "-c", MORE_INTERFACES)
        output = hosts.head.run(sys.executable, "-c", PRINT_VARIABLES, *expected)
    assert json.loads(output.splitlines()[-1]) == expected


def test_an_interface_that_the_user_chose_is_left_alone(monkeypatch, tmp_path):
    nccl_file = tmp_path / "nccl.conf"
    monkeypatch.setenv("NCCL_CONF_FILE", str(nccl_file))
    monkeypatch.delenv(NCCL, raising=False)
    monkeypatch.delenv(GLOO)
    nccl_file.write_text(f"# {NCCL}=ib0\n")
    assert interface_variables("127.0.0.1").keys() == {GLOO, NCCL}

    nccl_file.write_text(f"NCCL_DEBUG=WARN\n{NCCL}=ib0\n")
    assert interface_variables("127.0.0.1").keys() == {GLOO}

    nccl_file.unlink()
    monkeypatch.setenv(GLOO, "eth7")
    assert interface_variables("127.0.0.1").keys() == {NCCL}

    monkeypatch.setenv(NCCL, "^docker")
    assert interface_variables("127.0.0.1") == {}
