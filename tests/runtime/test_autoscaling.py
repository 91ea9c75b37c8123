"""The launcher files' own start commands, with Ray's real autoscaler adding nodes on this machine."""

import os
import secrets
import socket
import sys
import tempfile
from pathlib import Path

import pytest
import yaml

from tests.support import datasets
from tests.support.commands import Command, summary
from tests.support.jobs import table_job

pytestmark = pytest.mark.ray
CLUSTER = Path(__file__).parents[2] / "cluster"

# `ray start` joins a cluster only if it may leave loopback. This lets it think that it has.
RAY_ON_LOOPBACK = """ray() { "$PYTHON" -c "
from ray._private import ray_constants, services
from ray.scripts.scripts import main
ray_constants.ENABLE_RAY_CLUSTER = True
services.node_ip_address_from_perspective = lambda *args, **kwargs: '127.0.0.1'
main()" "$@"; }; """


def start_command(name, key, port):
    """Without `ray stop`, which would end every Ray on the machine, and on ports that are free."""
    stop, start = yaml.safe_load((CLUSTER / name).read_text())[key]
    assert stop == "ray stop"
    return f"{start.replace('6379', str(port))} --block --min-worker-port=0 --max-worker-port=0"


def test_a_job_waits_for_the_autoscalers_nodes_and_one_too_large_is_refused(tmp_path):
    from ray.autoscaler._private.fake_multi_node import node_provider as fake
    from ray.autoscaler._private.util import prepare_config

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    head = start_command("aws.yaml", "head_start_ray_commands", port)
    assert head == start_command("gcp.yaml", "head_start_ray_commands", port)
    config = prepare_config(yaml.safe_load((CLUSTER / "aws.yaml").read_text()))
    switches = ["use_node_id_as_ip", "disable_node_updaters", "disable_launch_config_check", "launch_multiple"]
    provider = {"type": "external", "module": f"{fake.__name__}.FakeMultiNodeProvider"}
    provider |= {"gcs_address": f"127.0.0.1:{port}", "head_node_id": fake.FAKE_HEAD_NODE_ID}
    kinds = config["available_node_types"]
    config["available_node_types"] = {
        "ray.head.default": kinds["head"],
        "cpu": kinds["gpu"] | {"resources": {"CPU": 1}},
    }
    config |= {"provider": provider | dict.fromkeys(switches, True), "head_node_type": "ray.head.default"}
    config |= {"docker": {}, "file_mounts": {}}
    job = table_job(datasets.table(tmp_path / "t.parquet"), {"run.name": "run"})
    with tempfile.TemporaryDirectory(prefix="rt", ignore_cleanup_errors=True) as home:
        Path(home, "ray_bootstrap_config.yaml").write_text(yaml.safe_dump(config))
        shared = {"HOME": home, "RAY_TMPDIR": home, "RAY_AUTH_TOKEN": secrets.token_hex()}
        node = {
            "PATH": os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]]),
            "PYTHONUNBUFFERED": "1",
            "RAY_enable_autoscaler_v2": "1",
            "RAY_FAKE_CLUSTER": "1",
            "RAY_CLOUD_INSTANCE_ID": fake.FAKE_HEAD_NODE_ID,
            "RAY_OVERRIDE_NODE_ID_FOR_TESTING": fake.FAKE_HEAD_NODE_ID,
        }
        ports = " --dashboard-port=0 --dashboard-agent-listen-port=0"
        with Command(tmp_path, head + ports, program=["bash", "-c"], **shared, **node) as cluster:
            cluster.until("Ray runtime started")
            shared["RAY_ADDRESS"] = f"127.0.0.1:{port}"
            with Command.train(tmp_path, job, "scaling.workers=5", **shared) as command:
                assert "asks for 5 workers of 1 CPU each, and the cluster can hold 4" in command.ends_with(2)
            with Command.train(tmp_path, job, **shared) as command:
                output = command.ends_with(0)
            assert "room for 1 worker of 1 CPU" in output and "autoscaler has been asked" in output
            assert summary(tmp_path / "runs/run")["steps"] == 20

            worker = start_command("aws.yaml", "worker_start_ray_commands", port) + " --dashboard-agent-listen-port=0"
            joining = shared | {"RAY_HEAD_IP": "127.0.0.1", "PYTHONUNBUFFERED": "1", "PYTHON": sys.executable}
            with Command(tmp_path, RAY_ON_LOOPBACK + worker, program=["bash", "-c"], **joining) as joined:
                joined.until("Ray runtime started")
