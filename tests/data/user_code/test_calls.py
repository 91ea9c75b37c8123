"""Which exceptions of the user's code cost a sample, and what a call does to the global generators."""

import errno
import random
import socket
import subprocess
import sys
import urllib.error

import numpy as np
import pytest
import torch

from raytrain_app.core import read_errors
from raytrain_app.data.user_code.calls import Caller, Failure, Witness
from raytrain_app.data.user_code.generators import DATASET, borrowed_generators, seed_generators, seeds_for
from raytrain_app.errors import JobError, RunFailed
from raytrain_app.utils import outage

SEEDS = seeds_for(np.array([7], np.uint64), DATASET)[0]


class EndpointConnectionError(Exception):
    """This has the name of botocore's."""


def http_error(status):
    return urllib.error.HTTPError("http://localhost/a.jpg", status, "message", {}, None)


def caused_by(cause):
    error = ValueError("cannot load the picture")
    error.__cause__ = cause
    return error


def raising(*errors):
    """Returns a function that raises these errors in turn, and then returns its draws."""
    pending = list(errors)

    def function():
        draws = random.random(), np.random.random(), torch.rand(()).item()
        if pending:
            raise pending.pop(0)
        return draws

    return function


def call(function, timeout_s=60, **keywords):
    with borrowed_generators():
        return Caller("code", timeout_s).call(function, SEEDS, row_name="t, row 3", **keywords)


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(outage, "pause", lambda seconds: None)


@pytest.mark.parametrize(
    "error",
    [
        ConnectionResetError(),
        TimeoutError(),
        MemoryError(),
        RuntimeError("DefaultCPUAllocator: can't allocate memory"),
        OSError(errno.ENOSPC, "No space left on device"),
        OSError(errno.ESTALE, "Stale file handle"),
        OSError("When reading key 'a': AWS Error NETWORK_CONNECTION during GetObject operation"),
        urllib.error.URLError(socket.gaierror(-2, "Name or service not known")),
        http_error(503),
        http_error(429),
        EndpointConnectionError(),
        caused_by(ConnectionRefusedError()),
    ],
    ids=repr,
)
def test_a_fault_of_the_network_or_the_host_is_retried_with_the_same_draws_and_never_drops(error):
    assert call(raising(error, error, error)) == call(raising())
    with pytest.raises(RunFailed, match="t, row 3"):
        call(raising(error), timeout_s=0)


@pytest.mark.parametrize(
    "error",
    [OSError("image file is truncated"), FileNotFoundError(2, "gone"), http_error(404), SystemExit(1)],
    ids=repr,
)
def test_any_other_exception_is_the_samples_and_names_its_line(error):
    failure = call(raising(error, error), witnesses=[Witness(raising(), SEEDS)])
    assert failure.reason.startswith(f"code raised {type(error).__name__} in test_calls.py, line ")


def test_a_network_error_that_the_trainer_is_handling_is_not_taken_for_the_samples():
    try:
        raise ConnectionError("a peer was lost")
    except ConnectionError:
        assert isinstance(call(raising(KeyError(1)), timeout_s=0), Failure)


def test_a_sample_is_not_blamed_for_a_fault_that_passes_or_that_strikes_every_row():
    assert call(raising(KeyError(1)), witnesses=[Witness(raising(), SEEDS)]) == call(raising())
    missing_files = raising(*[FileNotFoundError("/mnt/photos")] * 9)
    with pytest.raises(read_errors.ReadFailed, match=r"(?s)No sample is to blame.*Traceback.*/mnt/photos"):
        call(missing_files, witnesses=[Witness(missing_files, SEEDS)])


def test_the_users_job_error_stops_the_run():
    assert read_errors.fatal_message(call(raising(JobError("Relabel it."))).reason) == "Relabel it."


def test_the_generators_and_threads_are_given_back_and_draw_independently():
    def draws():
        return random.gauss(), np.random.normal(), torch.randn(()).item()

    seed_generators(SEEDS)
    expected = [draws(), draws()]
    seed_generators(SEEDS)
    first = draws()
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        assert call(lambda: (draws(), torch.get_num_threads()))[1] == 1
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(threads)
    assert [first, draws()] == expected

    agreements = 0
    for seeds in seeds_for(np.arange(200, dtype=np.uint64), DATASET):
        seed_generators(seeds)
        agreements += np.random.randint(2) == torch.randint(2, ()).item()
    assert 70 < agreements < 130


@pytest.mark.slow
def test_code_that_is_the_first_to_import_torch_draws_as_it_does_beside_torch():
    script = """
import sys
import numpy as np
from raytrain_app.data.user_code.calls import Caller
from raytrain_app.data.user_code.generators import DATASET, seeds_for

def draw():
    import torch
    return torch.rand(()).item()

assert "torch" not in sys.modules
print(Caller("code", 0).call(draw, seeds_for(np.array([7], np.uint64), DATASET)[0], row_name=""))
"""
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True, timeout=300)
    assert float(output.stdout) == call(lambda: torch.rand(()).item())
