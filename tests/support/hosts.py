"""Several hosts on this machine, with a Ray cluster on them.

Each host has its own network, mount, UTS and PID namespaces. A bridge in a further namespace joins the hosts to each
other and to nothing else, so not even this process can reach them. They share this machine's files, apart from their
home folders. Like a stock Debian, each maps its hostname to 127.0.1.1.
"""

import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import psutil

from tests.support.commands import Command, write_job

HEAD_PORT = 6379
INTERFACE = "eth0"
_UNSHARE = ("unshare", "--net", "--mount", "--uts", "--pid", "--fork", "--mount-proc", "--kill-child")
# This is the first process of a host. It collects orphans, and lives until its input closes, at the latest when this
# process dies. The kernel then kills all of the host's processes.
_INIT = "import signal, sys; signal.signal(signal.SIGCHLD, signal.SIG_IGN); print(flush=True); sys.stdin.read()"
# These settings keep a process on one machine, and a real host has none of them.
_UNSET_VARIABLES = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "RAY_ADDRESS")
_ENVIRONMENT = {
    "PYTHONPATH": str(Path(__file__).parents[2]),  # Jobs can then name models in tests/ and benchmarks/.
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": "a token for the tests",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    "REPORTER_UPDATE_INTERVAL_MS": "60000",
}
_OBJECT_STORE_BYTES = 200 << 20
_TIMEOUT_S = 120


def reason_to_skip():
    """Returns why hosts cannot be made on this machine, or None if they can."""
    for program in ("unshare", "nsenter", "ip"):
        if not shutil.which(program):
            return f"test hosts need the program `{program}`, from Linux's util-linux or iproute2"
    script = "ip link add type bridge && ip link add type veth && mount --bind /etc/hosts /etc/hosts"
    trial = subprocess.run([*_UNSHARE, "sh", "-c", script], capture_output=True, text=True, timeout=_TIMEOUT_S)
    if trial.returncode:
        return f"test hosts need root, and a kernel with namespaces, bridges and veth: {trial.stderr.strip()}"
    return None


@dataclass(frozen=True)
class Host:
    name: str
    address: str
    mac_address: str
    # This is where other hosts and this process see the host's home folder. Ray's logs are below it, in ray/.
    home: Path
    # These words run the program that follows them on the host.
    prefix: tuple[str, ...]

    def run(self, *command):
        """Runs a program on this host to its end, and returns its output."""
        return _run(*self.prefix, *command)


class Hosts:
    """Makes `count` hosts, of which the first is the head. No process of theirs outlives the `with` block."""

    def __init__(self, count=2):
        with ExitStack() as stack:
            # The path is short, since Ray makes sockets below it.
            self._folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="h", dir="/tmp")))
            self._switch = _start_namespaces(stack)
            self._on_switch("ip", "link", "add", "bridge0", "up", "type", "bridge")
            self.hosts = [self._add_host(stack, number) for number in range(1, count + 1)]
            self.head = self.hosts[0]
            for host in self.hosts:
                self._configure(host)
            self._stack = stack.pop_all()

    def start_ray(self, cpus):
        """Starts a Ray node on each host. `cpus` has the number of CPUs that each one offers."""
        for host, count in zip(self.hosts, cpus, strict=True):
            self.start_node(host, count)

    def start_node(self, host, cpus):
        if host is self.head:
            role = ["--head", f"--port={HEAD_PORT}", "--include-dashboard=false", "--no-monitor"]
        else:
            role = [f"--address={self.head.address}:{HEAD_PORT}"]
        host.run(
            *(sys.executable, "-m", "ray.scripts.scripts", "start", *role),
            f"--node-ip-address={host.address}",
            f"--num-cpus={cpus}",
            "--num-gpus=0",
            f"--object-store-memory={_OBJECT_STORE_BYTES}",
        )

    def command(self, folder, *arguments, program=(sys.executable, "-m", "raytrain_app"), **environment):
        """Returns a `Command` that runs on the head and joins its Ray. Its `process` is the program's parent."""
        variables = {"RAY_ADDRESS": f"{self.head.address}:{HEAD_PORT}"} | environment
        settings = [f"{name}={value}" for name, value in variables.items()]
        return Command(folder, *arguments, program=(*self.head.prefix, "env", f"--chdir={folder}", *settings, *program))

    def train(self, folder, job, *overrides, **environment):
        write_job(folder, job)
        return self.command(folder, "train", "job.yaml", *overrides, **environment)

    def silence(self, host):
        """Makes all packets to and from a host vanish. No socket gets an error, and the host's link stays up."""
        self._on_switch("ip", "link", "set", host.name, "nomaster")

    def restore(self, host):
        self._on_switch("ip", "link", "set", host.name, "master", "bridge0")

    def close(self):
        self._stack.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def _on_switch(self, *command):
        _run("nsenter", f"--target={self._switch.pid}", "--net", *command)

    def _add_host(self, stack, number):
        init = _start_namespaces(stack)
        # Every host sees its own home folder under this one path, because Ray's nodes all use the head's paths.
        home = self._folder / "home"
        home.mkdir(exist_ok=True)
        variables = _ENVIRONMENT | {"HOME": home, "RAY_TMPDIR": home}
        prefix = (
            *("nsenter", f"--target={init.pid}", "--net", "--mount", "--uts", "--pid", "env"),
            *(f"--unset={name}" for name in _UNSET_VARIABLES),
            *(f"{name}={value}" for name, value in variables.items()),
        )
        host = Host(
            name=f"host{number}",
            address=f"192.0.2.{number}",
            mac_address=f"02:00:00:00:00:{number:02x}",
            home=self._folder / f"host{number}",
            prefix=prefix,
        )
        peer = ("peer", "name", INTERFACE, "address", host.mac_address, "netns", init.pid)
        self._on_switch("ip", "link", "add", host.name, "up", "master", "bridge0", "type", "veth", *peer)
        return host

    def _configure(self, host):
        host.home.mkdir()
        # With this file, Ray does not ask the metadata addresses which cloud it is on.
        (host.home / "ray_bootstrap_config.yaml").write_text("provider:\n  type: local\n")
        (host.home / "hosts").write_text(f"127.0.0.1 localhost\n127.0.1.1 {host.name}\n")
        (host.home / "nsswitch.conf").write_text("passwd: files\ngroup: files\nhosts: files\n")
        script = [
            f"mount --bind {host.home} $HOME",
            "mount --bind $HOME/hosts /etc/hosts",
            "if [ -e /etc/nsswitch.conf ]; then mount --bind $HOME/nsswitch.conf /etc/nsswitch.conf; fi",
            f"hostname {host.name}",
            "ip link set lo up",
            f"ip address add {host.address}/24 dev {INTERFACE}",
            f"ip link set {INTERFACE} up",
        ]
        # If ARP could fail, a silent host would soon be reported as unreachable.
        for other in self.hosts:
            if other is not host:
                script.append(f"ip neigh add {other.address} lladdr {other.mac_address} dev {INTERFACE} nud permanent")
        host.run("sh", "-e", "-c", "\n".join(script))


def _start_namespaces(stack):
    """Returns the first process of a new set of namespaces. Closing `stack` ends it, and waits for all the others."""
    unshare = subprocess.Popen(
        [*_UNSHARE, sys.executable, "-S", "-c", _INIT],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        start_new_session=True,
    )
    stack.enter_context(unshare)
    assert unshare.stdout.readline(), "the namespaces could not be made"
    (init,) = psutil.Process(unshare.pid).children()
    # A fork of this process may hold the input open, so closing that is not enough.
    stack.callback(init.kill)
    return init


def _run(*command):
    # A pipe would stay open for as long as the daemons that the command starts.
    with tempfile.TemporaryFile("w+") as output:
        words = [str(word) for word in command]
        result = subprocess.run(words, stdin=subprocess.DEVNULL, stdout=output, stderr=output, timeout=_TIMEOUT_S)
        output.seek(0)
        text = output.read()
    assert result.returncode == 0, f"{words} failed:\n{text}"
    return text
