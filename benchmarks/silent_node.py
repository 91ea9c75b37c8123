"""The time from a node whose packets just stop to the next step, on the demo's job. The target is 25 s.

The hosts are namespaces on this machine, so it needs root on Linux.
"""

import argparse
import itertools
import tempfile
import time
from pathlib import Path

from raytrain_app.models.policy import Inputs, PolicyNetwork
from tests.support.step_log import log_steps, step_times

# Each host offers one CPU, so with two workers the third host is a spare.
_HOSTS_AND_WORKERS = {"elastic": (2, "[1,2]"), "fixed": (3, "2")}
# A step that was under way may still end this soon after the silence begins.
_STEP_UNDER_WAY_S = 1.0
# A run has recovered only if it also gets through this many steps after the first.
_STEPS_AFTER_RECOVERY = 300
_DEADLINE_S = 180


def policy(embodiments: dict[str, tuple[int, int]], horizon: int, inputs: Inputs, folder: str) -> PolicyNetwork:
    log_steps(folder)
    return PolicyNetwork(embodiments, horizon, inputs)


def measure(case: str, seconds_before: float) -> None:
    # The workers import this module for its model, and must not spend their start on these imports.
    from tests.support.hosts import Hosts, reason_to_skip

    if reason := reason_to_skip():
        raise SystemExit(reason)
    num_hosts, workers = _HOSTS_AND_WORKERS[case]
    with tempfile.TemporaryDirectory() as folder, Hosts(num_hosts) as hosts:
        hosts.start_ray(cpus=[1] * num_hosts)
        job = [f"run.storage={folder}", "train.steps=10000000", "train.validate_every=100000", "wandb.mode=disabled"]
        job += [f"scaling.workers={workers}", "task.model=benchmarks.silent_node:policy"]
        with hosts.command(Path(folder), "demo", *job, f"task.model_args.folder={folder}") as command:
            command.until(lambda: sum(bool(step_times(folder, host.name)) for host in hosts.hosts) == 2, _DEADLINE_S)
            time.sleep(seconds_before)
            survivor, victim = [host for host in hosts.hosts if step_times(folder, host.name)]
            hosts.silence(victim)
            silenced_at = time.time()

            def later_steps() -> list[float]:
                return [at for at in step_times(folder, survivor.name) if at > silenced_at + _STEP_UNDER_WAY_S]

            command.until(lambda: len(later_steps()) > _STEPS_AFTER_RECOVERY, _DEADLINE_S)
            times = later_steps()
    longest_pause = max(later - earlier for earlier, later in itertools.pairwise(times))
    print(
        f"A silent node to the next step, {case}: {times[0] - silenced_at:.1f} s. "
        f"The longest pause in the {len(times) - 1} steps after it: {longest_pause:.1f} s."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--case", choices=list(_HOSTS_AND_WORKERS), help="the default is both")
    parser.add_argument("--after", type=float, default=15, help="seconds of training before the silence")
    arguments = parser.parse_args()
    for case in [arguments.case] if arguments.case else _HOSTS_AND_WORKERS:
        measure(case, arguments.after)


if __name__ == "__main__":
    main()
