"""`raytrain` as a real process, and the files that it leaves."""

import json
import os
import struct
import subprocess
import sys
import time
import uuid
from contextlib import suppress

import psutil
from wandb.proto import wandb_internal_pb2

from raytrain_app.config.jobfile import dump_job


class Command:
    """Ends whatever it started when its `with` block does."""

    def __init__(self, folder, *arguments, program=(sys.executable, "-m", "raytrain_app"), **environment):
        self._output = folder / f"output-{uuid.uuid4().hex}.txt"
        self._family = set()
        with self._output.open("w") as output:
            command = [*map(str, program), *map(str, arguments)]
            self.process = psutil.Popen(
                command, cwd=folder, env=os.environ | environment, stdout=output, stderr=subprocess.STDOUT
            )

    @classmethod
    def train(cls, folder, job, *overrides, **environment):
        (folder / "job.yaml").write_text(dump_job(job))
        return cls(folder, "train", "job.yaml", *overrides, **environment)

    @property
    def output(self):
        return self._output.read_text()

    def family(self):
        """Its descendants that are still alive, also after its own death."""
        with suppress(psutil.NoSuchProcess):
            self._family.update(self.process.children(recursive=True))
        return [each for each in self._family if _alive(each)]

    def child(self, title):
        return next(each for each in self.family() if title in " ".join(each.cmdline()))

    def until(self, condition, deadline=120):
        """Waits for a condition, or for some text in the output."""
        end = time.monotonic() + deadline
        while not (condition in self.output if isinstance(condition, str) else condition()):
            assert time.monotonic() < end and self.process.poll() is None, f"never saw {condition}:\n{self.output}"
            time.sleep(0.05)
        self.family()

    def ends_with(self, status, deadline=180):
        with suppress(psutil.TimeoutExpired):
            self.process.wait(deadline)
        assert self.process.poll() == status, self.output
        return self.output

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in [*self.family(), self.process]:
            with suppress(psutil.NoSuchProcess):
                process.kill()


def _alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def summary(folder):
    return json.loads((folder / "summary.json").read_text())


def reached(folder, step):
    """A condition: this run's metrics have got as far as `step`."""

    def check():
        with suppress(OSError, IndexError, ValueError):
            return json.loads((folder / "metrics.jsonl").read_text().splitlines()[-1])["global_step"] >= step
        return False

    return check


def wandb_records(path):
    """An offline file is LevelDB's log format: 32 KiB blocks of chunks, each with a 7-byte header."""
    data, position, record = path.read_bytes(), 7, b""
    while position + 7 <= len(data):
        if (left := -position % 32768) and left < 7:
            position += left
            continue
        _, length, kind = struct.unpack_from("<IHB", data, position)
        record += data[position + 7 : position + 7 + length]
        position += 7 + length
        if kind in (1, 4):
            yield wandb_internal_pb2.Record.FromString(record)
            record = b""


def wandb_rows(path):
    histories = (record.history.item for record in wandb_records(path) if record.HasField("history"))
    rows = [
        {each.key or "/".join(each.nested_key): json.loads(each.value_json) for each in items} for items in histories
    ]
    return [{key: value for key, value in row.items() if key[0] != "_"} for row in rows]
