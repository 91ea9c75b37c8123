"""Stand-ins for NVIDIA's programs. All that they print is synthetic."""

import os
import sys
import time
from contextlib import suppress

import psutil

_PROGRAM = """#!{python} -S
import os, sys, time

gpus, mode, arguments = {gpus!r}, {mode!r}, sys.argv[1:]
open(sys.argv[0] + ".pids", "a").write(f"{{os.getpid()}}\\n")
if arguments[0].startswith("--query-gpu="):
    for index, (uuid, name, capability, _, _) in enumerate(gpus):
        values = {{"index": index, "uuid": uuid, "name": name, "clocks.max.sm": 2000, "compute_cap": capability}}
        print(", ".join(str(values[field]) for field in arguments[0].partition("=")[2].split(",")))
elif arguments[0] == "discovery":  # DCGM numbers them the other way round
    for entity, (uuid, name, *_) in enumerate(reversed(gpus)):
        print(f"| {{entity}}      | Name: {{name}} |\\n|        | PCI Bus ID: 0 |\\n|        | Device UUID: {{uuid}} |")
elif mode == "die":
    sys.exit("Failed to initialize NVML: Driver/library version mismatch")
else:
    dcgm = sys.argv[0].endswith("dcgmi")
    print("#Entity   TENSO   SMCLK\\nID" if dcgm else "# gpu   pclk   mmaact\\n# Idx    MHz    GPM:%")
    while True:  # every GPU, also those that were not asked for
        for index, (*_, activity, clock) in enumerate(reversed(gpus) if dcgm else gpus):
            if mode == "flood":
                sys.stdout.write("x" * 100_000)
            elif mode != "silent":
                print(f"GPU {{index}} {{activity / 100}} {{clock}}" if dcgm else f"{{index}} {{clock}} {{activity}}")
        time.sleep(0 if mode == "flood" else 0.2)
"""
H100 = "NVIDIA H100 80GB HBM3"


def stand_ins(folder, gpus, mode="steady"):
    """Writes `nvidia-smi` and `dcgmi`, and returns a PATH with them first.

    Each GPU is (uuid, name, compute capability, tensor activity, clock), with a maximum clock of 2000.
    """
    folder.mkdir(exist_ok=True)
    for name in ("nvidia-smi", "dcgmi"):
        (folder / name).write_text(_PROGRAM.format(python=sys.executable, gpus=gpus, mode=mode))
        (folder / name).chmod(0o755)
    return f"{folder}{os.pathsep}{os.environ['PATH']}"


def started(folder):
    return [int(pid) for path in folder.glob("*.pids") for pid in path.read_text().split()]


def assert_gone(pids):
    for _ in range(200):
        alive = []
        for pid in pids:
            with suppress(psutil.NoSuchProcess):
                alive += [pid] * (psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
        if not alive:
            return
        time.sleep(0.05)
    raise AssertionError(alive)
