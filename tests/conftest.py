import os
import resource
import shutil
import signal
import tempfile
from contextlib import closing
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


def pytest_configure(config):
    """Keeps Ray, wandb and the S3 client on loopback, and out of the user's home folder and Ray cluster."""
    # The stores that thousands of tests have mapped stay open, and many systems allow only 1,024 files by default.
    _, max_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max_files, max_files))
    # A shell script's background job ignores Ctrl-C, and the commands that tests interrupt would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    home = Path(tempfile.mkdtemp(prefix="rt"))  # The path is short, since Ray makes sockets below it.
    config.add_cleanup(lambda: shutil.rmtree(home, ignore_errors=True))
    # With this file, Ray does not ask the metadata addresses which cloud it is on.
    (home / "ray_bootstrap_config.yaml").write_text("provider:\n  type: local\n")
    for name in list(os.environ):
        if name.lower().endswith("_proxy") or name.startswith(("WANDB_", "AWS_", "RAY_ADDRESS", "RAY_AUTH", "XDG_")):
            del os.environ[name]
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Ray starts hundreds of processes that import this package.
    os.environ.setdefault("HF_HOME", str(Path.home() / ".cache/huggingface"))
    os.environ.update(
        HOME=str(home),
        RAY_TMPDIR=str(home),
        RAY_USAGE_STATS_ENABLED="0",
        RAY_USAGE_STATS_REPORT_URL="",  # Otherwise a head would report that usage statistics are off.
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
        RAY_worker_niceness="0",  # Otherwise other tests could starve Ray's workers until they look hung.
        GLOO_SOCKET_IFNAME="lo",
        WANDB_MODE="offline",
        WANDB_ERROR_REPORTING="false",
        AWS_EC2_METADATA_DISABLED="true",
        AWS_ACCESS_KEY_ID="test",
        AWS_SECRET_ACCESS_KEY="test",
        HF_HUB_OFFLINE="1",
        OMP_NUM_THREADS="1",
        # Jobs can then name models in tests.support.
        PYTHONPATH=os.pathsep.join(filter(None, [str(config.rootpath), os.environ.get("PYTHONPATH")])),
    )


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("no CUDA device")


@pytest.fixture
def robots():
    folder = os.environ.get("RAYTRAIN_TEST_DATA")
    if not folder:
        pytest.skip("RAYTRAIN_TEST_DATA does not name the folder of public robot datasets")
    return Path(folder, "robots")


@pytest.fixture
def s3():
    from tests.support.s3 import Bucket

    with closing(Bucket()) as bucket:
        yield bucket
