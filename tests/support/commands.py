"""Runs `raytrain` as a real process or inside this one, and reads the files that it leaves."""

import io
import json
import os
import struct
import subprocess
import sys
import time
import uuid
from contextlib import chdir, redirect_stderr, redirect_stdout, suppress

import psutil
import pytest
from wandb.proto import wandb_internal_pb2

from raytrain_app.cli import main
from raytrain_app.config.jobfile import dump_job

# An offline wandb file has LevelDB's log format: blocks of chunks, where a record is one chunk or several.
_FILE_HEADER_BYTES = 7
_BLOCK_BYTES = 32768
_CHUNK_HEADER = struct.Struct("<IHB")  # It holds a checksum, the chunk's length and its kind.
_WHOLE_RECORD = 1
_LAST_CHUNK = 4


class Command:
    """A process whose output goes to a file. It and all that it started are killed when its `with` block ends."""

    def __init__(self, folder, *arguments, program=(sys.executable, "-m", "raytrain_app"), **environment):
        self._output = folder / f"output-{uuid.uuid4().hex}.txt"
        self._family = set()
        # The token of a cluster that this process has joined must not reach a command that uses another cluster.
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("RAY_AUTH")}
        command = [*map(str, program), *map(str, arguments)]
        with self._output.open("w") as output:
            self.process = psutil.Popen(
                command, cwd=folder, env=inherited | environment, stdout=output, stderr=subprocess.STDOUT
            )

    @classmethod
    def train(cls, folder, job, *overrides, **environment):
        write_job(folder, job)
        return cls(folder, "train", "job.yaml", *overrides, **environment)

    @property
    def output(self):
        return self._output.read_text()

    def family(self):
        """Returns the descendants that are still alive, even after the command's own process has died."""
        with suppress(psutil.NoSuchProcess):
            self._family.update(self.process.children(recursive=True))
        return [process for process in self._family if _is_alive(process)]

    def child(self, title):
        """Returns a descendant whose command line contains `title`."""
        for process in self.family():
            with suppress(psutil.NoSuchProcess):
                if title in " ".join(process.cmdline()):
                    return process
        raise AssertionError(f"no process is called {title}:\n{self.output}")

    def until(self, condition, deadline=120):
        """Waits until a function returns true, or until some text is in the output."""
        end = time.monotonic() + deadline
        while not self._holds(condition):
            assert time.monotonic() < end and self.process.poll() is None, f"never saw {condition}:\n{self.output}"
            time.sleep(0.05)
        self.family()  # Descendants can be found only while their parents live.

    def ends_with(self, status, deadline=180):
        """Waits for the process, checks its exit status and returns its output."""
        with suppress(psutil.TimeoutExpired):
            self.process.wait(deadline)
        assert self.process.poll() == status, self.output
        return self.output

    def _holds(self, condition):
        if isinstance(condition, str):
            return condition in self.output
        return condition()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in [*self.family(), self.process]:
            with suppress(psutil.NoSuchProcess):
                process.kill()


def wait_until(condition, deadline=30):
    end = time.monotonic() + deadline
    while not condition():
        assert time.monotonic() < end, f"never saw {condition}"
        time.sleep(0.01)


def _is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def run_command(folder, *arguments, status):
    """Runs `raytrain` inside this process, checks its exit status and returns its output.

    This saves the seconds that a `Command` spends on imports. It uses the cluster that this process has joined.
    """
    output = io.StringIO()
    with chdir(folder), redirect_stdout(output), redirect_stderr(output), pytest.raises(SystemExit) as ending:
        main([str(argument) for argument in arguments])
    assert ending.value.code == status, output.getvalue()
    return output.getvalue()


def write_job(folder, job):
    (folder / "job.yaml").write_text(dump_job(job))


def summary(folder):
    return json.loads((folder / "summary.json").read_text())


def reached(folder, step):
    """Returns a condition for `Command.until`: this run's metrics have got as far as `step`."""

    def has_reached_step():
        with suppress(OSError, IndexError, ValueError):
            last_line = (folder / "metrics.jsonl").read_text().splitlines()[-1]
            return json.loads(last_line)["global_step"] >= step
        return False

    return has_reached_step


def whole_checkpoints(folder):
    """Returns each checkpoint's `state.json`, which is the last of its files to be written."""
    return sorted(folder.glob("checkpoints/step-*/state.json"))


def modification_times(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


def files_containing(folder, text):
    return [path for path in folder.rglob("*") if path.is_file() and text.encode() in path.read_bytes()]


def wandb_files(folder):
    """Returns a run's offline wandb files, oldest first. Each start of the monitor writes one."""
    return sorted(folder.glob("wandb/offline-run-*/*.wandb"))


def wandb_records(path):
    """Yields the records of an offline wandb file."""
    data = path.read_bytes()
    position = _FILE_HEADER_BYTES
    record = b""
    while position + _CHUNK_HEADER.size <= len(data):
        left_in_block = -position % _BLOCK_BYTES
        if 0 < left_in_block < _CHUNK_HEADER.size:
            position += left_in_block
            continue
        _, length, kind = _CHUNK_HEADER.unpack_from(data, position)
        position += _CHUNK_HEADER.size
        record += data[position : position + length]
        position += length
        if kind in (_WHOLE_RECORD, _LAST_CHUNK):
            yield wandb_internal_pb2.Record.FromString(record)
            record = b""


def wandb_rows(path):
    """Returns the rows that were logged to an offline wandb file, without the keys that wandb adds."""
    rows = []
    for record in wandb_records(path):
        if record.HasField("history"):
            row = {item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in record.history.item}
            rows.append({key: value for key, value in row.items() if not key.startswith("_")})
    return rows
