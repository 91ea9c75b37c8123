"""Tests the reaper on a stand-in for a cluster. The tests in ../driver check that a real Ray leaves no process."""

import os
import signal
import subprocess
import sys
from contextlib import ExitStack, closing, suppress

import psutil
import pytest

from raytrain_app.runtime.cluster import reaper
from raytrain_app.runtime.cluster.reaper import Reaper
from tests.support.commands import wait_until

# The cluster's process is a daemon: its parent has gone, it has a session of its own, and it ignores SIGTERM.
# The driver's fork holds all of the driver's pipes open, and like the driver's other child it is not of the cluster.
DRIVER = """
import os, runpy, subprocess, sys, time
reaper = runpy.run_path(sys.argv[1])["Reaper"]()
with reaper.marking():
    daemon = subprocess.check_output(
        "trap '' TERM; sleep 100 >/dev/null & echo $!", shell=True, start_new_session=True
    )
reaper.set_session_folder(sys.argv[2])
child = subprocess.Popen(["sleep", "100"], start_new_session=True)
fork = os.fork()
if not fork:
    os.setsid()
    time.sleep(100)
    os._exit(0)
while os.getsid(fork) != fork:
    time.sleep(0.01)
print(int(daemon), child.pid, fork, flush=True)
input()
reaper.close()
"""


def has_ended(process):
    with suppress(psutil.NoSuchProcess):
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    return True


def kill(process):
    with suppress(psutil.NoSuchProcess):
        process.kill()


@pytest.mark.parametrize("is_killed", [False, True])
def test_a_cluster_ends_with_its_driver_and_no_other_process_does(tmp_path, is_killed):
    spilled_objects = tmp_path / "ray_spilled_objects_abc"
    logs = tmp_path / "logs"
    spilled_objects.mkdir()
    logs.mkdir()
    with ExitStack() as stack:
        with stack.enter_context(closing(Reaper())).marking():
            process_of_another_run = stack.enter_context(psutil.Popen(["sleep", "100"]))
        stack.callback(kill, process_of_another_run)
        command = [sys.executable, "-c", DRIVER, reaper.__file__, tmp_path]
        driver = psutil.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True)
        stack.enter_context(driver)
        daemon, *others = [psutil.Process(int(pid)) for pid in driver.stdout.readline().split()]
        (script,) = set(driver.children()) - set(others)
        for process in (daemon, script, *others):
            stack.callback(kill, process)
        daemon.suspend()

        if is_killed:
            os.killpg(driver.pid, signal.SIGKILL)
        else:
            os.write(driver.stdin.fileno(), b"\n")
        assert driver.wait(30) == (-signal.SIGKILL if is_killed else 0)
        wait_until(lambda: has_ended(script))

        assert has_ended(daemon)
        assert not any(has_ended(process) for process in (process_of_another_run, *others))
        # A driver that ends in order has shut Ray down, which deletes the spilled objects itself.
        assert spilled_objects.exists() != is_killed
        assert logs.exists()
