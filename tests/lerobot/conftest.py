"""These tests need LeRobot. `make test-lerobot` builds an environment that has it, and they skip in any other."""

import importlib.util

import pytest

from tests.lerobot import support
from tests.support.ranks import FORK

HAS_LEROBOT = importlib.util.find_spec("lerobot") is not None
if HAS_LEROBOT:
    # Importing LeRobot takes many seconds, which each rank would otherwise spend again.
    FORK.set_forkserver_preload(["tests.support.preload", "tests.lerobot.preload"])


@pytest.fixture(scope="session", autouse=True)
def _needs_lerobot():
    if not HAS_LEROBOT:
        pytest.skip("LeRobot is not installed. Run `make test-lerobot`.")
    importlib.import_module("tests.lerobot.preload")


@pytest.fixture(scope="session")
def jobs(_needs_lerobot, tmp_path_factory):
    return support.Jobs(tmp_path_factory.mktemp("lerobot"))
