"""Tests that a monitoring program ends with the process that reads it."""

import subprocess
import sys

from tests.support.nvidia import FOUR_GPUS, assert_gone, stand_ins, started

READER_SOURCE = """
import sys
import threading

from raytrain_app.telemetry.ofu.subprocess_output import stream_lines

for line in stream_lines([sys.argv[1], "dmon"], threading.Event(), silence_timeout_s=60):
    print(line, flush=True)
"""


def test_the_program_does_not_outlive_a_killed_reader(tmp_path):
    stand_ins(tmp_path, FOUR_GPUS, mode="silent")
    command = [sys.executable, "-c", READER_SOURCE, tmp_path / "nvidia-smi"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as reader:
        assert b"mmaact" in reader.stdout.readline()
        reader.kill()
    assert_gone(started(tmp_path))
