"""Brings up a Ray cluster of several nodes on this machine, until Ctrl-C. It takes down only what it started.

As on a cloud, the head offers no CPU and asks for a token. The cluster listens only on loopback.
"""

import argparse
import os
import secrets
import shlex
import signal
import site
import socket
import sys
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def isolate(folder: Path) -> None:
    """Gives the cluster its own home folder and token. Call this before importing Ray."""
    # Ray asks the cloud metadata addresses which cloud it is on, unless this file is in its home folder.
    (folder / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    (folder / "token").touch(0o600)
    (folder / "token").write_text(secrets.token_hex(32))
    for name in [name for name in os.environ if name.startswith(("RAY_ADDRESS", "RAY_AUTH", "WANDB_API_KEY"))]:
        del os.environ[name]
    os.environ.update(
        PYTHONUSERBASE=site.getuserbase(),
        HOME=str(folder),
        PATH=os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", "")]),
        RAY_TMPDIR=str(folder),
        RAY_AUTH_MODE="token",
        RAY_AUTH_TOKEN_PATH=str(folder / "token"),
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # Despite its name, this keeps Ray on loopback on Linux too.
        RAY_USAGE_STATS_ENABLED="0",
        RAY_USAGE_STATS_REPORT_URL="",  # Otherwise the head would send word that usage statistics are off.
        RAY_JOB_STOP_WAIT_TIME_S="120",
        GLOO_SOCKET_IFNAME=next(name for _, name in socket.if_nameindex() if name.startswith("lo")),
    )


def serve(nodes: int, cpus: int, stack: ExitStack) -> None:
    from ray.cluster_utils import Cluster

    from raytrain_app.runtime.ray_compat import record_cluster_address

    cluster = Cluster(shutdown_at_exit=False)
    dashboard = free_port()
    stack.callback(cluster.shutdown)
    cluster.add_node(
        num_cpus=0, include_dashboard=True, dashboard_port=dashboard, dashboard_agent_listen_port=free_port()
    )
    # Without this, a submitted job could join another cluster on this machine.
    record_cluster_address(cluster.address)
    for number in range(1, nodes + 1):
        # Each node needs a folder of its own, or the nodes would unpack a job's files over each other's.
        files_folder = f"runtime_resources_{number}"
        node = cluster.add_node(
            num_cpus=cpus, runtime_env_dir_name=files_folder, dashboard_agent_listen_port=free_port()
        )
        print(f"Node {number} is up. To lose it: kill -9 {node.all_processes['raylet'][0].process.pid}")
    settings = {
        "RAY_ADDRESS": cluster.address,
        "RAY_API_SERVER_ADDRESS": f"http://127.0.0.1:{dashboard}",
        "RAY_AUTH_TOKEN_PATH": os.environ["RAY_AUTH_TOKEN_PATH"],
    }
    exports = " ".join(f"{name}={shlex.quote(value)}" for name, value in settings.items())
    print(f"Paste this into another terminal. Ctrl-C here takes the cluster down.\nexport {exports}", flush=True)
    cluster.head_node.all_processes["gcs_server"][0].process.wait()
    sys.exit("The head has died.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=2, help="worker nodes, beside the head")
    parser.add_argument("--cpus", type=int, default=1, help="that each worker node offers")
    arguments = parser.parse_args()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        isolate(Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True))))
        serve(arguments.nodes, arguments.cpus, stack)


if __name__ == "__main__":
    main()
