"""The time that `raytrain serve` adds to `predict`, for a state. Give it the folder of a run without cameras."""

import argparse
import re
import statistics
import subprocess
import sys
import time

import msgpack
import numpy as np
from websockets.sync.client import connect

import raytrain_app
from raytrain_app.commands.serving.messages import pack

_WARMUP_CALLS = 50


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("--calls", type=int, default=1000)
    arguments = parser.parse_args()
    policy = raytrain_app.load(arguments.run)
    embodiment, robot = next(iter(policy.task.data.robots.items()))
    state = np.array(robot.state.mean, np.float32)

    command = [sys.executable, "-m", "raytrain_app", "serve", arguments.run, "--port=0", "--device=cpu"]
    server = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
    direct_ms = []
    served_ms = []
    try:
        url = next(match[0] for line in server.stdout or () if (match := re.search(r"ws://\S+", line)))
        with connect(url, compression=None, proxy=None) as connection:
            connection.recv()
            # The two take turns, so that both meet the same load on the machine.
            for seed in range(_WARMUP_CALLS + arguments.calls):
                start = time.perf_counter()
                expected = policy.predict(embodiment=embodiment, state=state, seed=seed)
                middle = time.perf_counter()
                connection.send(pack({"observation/state": state, "embodiment": embodiment, "seed": seed}))
                actions = msgpack.unpackb(connection.recv())["actions"]
                end = time.perf_counter()
                assert actions[b"data"] == expected.tobytes()
                direct_ms.append(1000 * (middle - start))
                served_ms.append(1000 * (end - middle))
    finally:
        server.terminate()
        server.wait()
    direct = statistics.median(direct_ms[_WARMUP_CALLS:])
    served = statistics.median(served_ms[_WARMUP_CALLS:])
    print(f"predict {direct:.2f} ms, served {served:.2f} ms: serving adds {served - direct:.2f} ms at the median.")


if __name__ == "__main__":
    main()
