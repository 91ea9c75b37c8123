"""Stand-ins for NVIDIA's programs `nvidia-smi` and `dcgmi`. All that they print is synthetic."""

import os
import sys
import time
from typing import NamedTuple

import psutil

H100 = "NVIDIA H100 80GB HBM3"
_EXIT_TIMEOUT_S = 10

# This is the source of both programs. `stand_ins` puts the lines that define GPUS and MODE in front of it.
_PROGRAM = """
import os
import sys
import time


def print_query(fields):
    for index, gpu in enumerate(GPUS):
        values = {"index": index, "clocks.max.sm": 2000, "compute_cap": gpu["capability"], **gpu}
        print(", ".join(str(values[field]) for field in fields))


def print_discovery():
    for number, gpu in enumerate(GPUS):
        print(f"| {number}      | Name: {gpu['name']} |")
        print("|        | PCI Bus ID: 0 |")
        print(f"|        | Device UUID: {gpu['uuid']} |")


def print_readings():
    # It prints every GPU, including those that were not asked for.
    for number, gpu in enumerate(GPUS):
        if IS_DCGM:
            print("GPU", number, gpu["activity"] / 100, gpu["clock_mhz"])
        else:
            print(number, gpu["clock_mhz"], gpu["activity"])


def monitor():
    if MODE == "die":
        sys.exit("Failed to initialize NVML: Driver/library version mismatch")
    print("#Entity   TENSO   SMCLK\\nID" if IS_DCGM else "# gpu   pclk   mmaact\\n# Idx    MHz    GPM:%")
    while MODE == "flood":
        sys.stdout.write("x" * 100_000)
    while True:
        if MODE != "silent":
            print_readings()
        time.sleep(0.2)


with open(sys.argv[0] + ".pids", "a") as file:
    file.write(f"{os.getpid()}\\n")

IS_DCGM = sys.argv[0].endswith("dcgmi")
if IS_DCGM:
    # DCGM numbers the GPUs the other way round, so that only their UUIDs match those of nvidia-smi.
    GPUS.reverse()

command = sys.argv[1]
if command.startswith("--query-gpu="):
    print_query(command.removeprefix("--query-gpu=").split(","))
elif command == "discovery":
    print_discovery()
else:
    monitor()
"""


class FakeGpu(NamedTuple):
    """A GPU and its constant readings. `capability` is the compute capability, and `activity` is a percentage."""

    uuid: str
    name: str
    capability: float
    activity: float
    clock_mhz: float


FOUR_GPUS = [
    FakeGpu(f"GPU-0{index}", H100, capability=9.0, activity=10 * (index + 1), clock_mhz=1000 + index)
    for index in range(4)
]


def stand_ins(folder, gpus, mode="steady"):
    """Writes both programs into `folder`, and returns a PATH on which they come first.

    Each of `gpus` is a `FakeGpu`, or a tuple of its fields. Its maximum clock is 2,000 MHz.
    `mode` says how the programs behave when they are asked to monitor: "steady", "die", "silent" or "flood".
    """
    gpu_dicts = [FakeGpu(*gpu)._asdict() for gpu in gpus]
    source = f"#!{sys.executable} -S\nGPUS = {gpu_dicts!r}\nMODE = {mode!r}\n{_PROGRAM}"
    folder.mkdir(exist_ok=True)
    for name in ("nvidia-smi", "dcgmi"):
        (folder / name).write_text(source)
        (folder / name).chmod(0o755)
    return f"{folder}{os.pathsep}{os.environ['PATH']}"


def started(folder):
    """Returns the process id of every run of the programs in `folder`."""
    return [int(pid) for path in folder.glob("*.pids") for pid in path.read_text().split()]


def assert_gone(pids):
    """Waits for these processes to end, and fails if one does not."""
    deadline = time.monotonic() + _EXIT_TIMEOUT_S
    while True:
        running_pids = [pid for pid in pids if _is_running(pid)]
        if not running_pids:
            return
        assert time.monotonic() < deadline, running_pids
        time.sleep(0.05)


def _is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
