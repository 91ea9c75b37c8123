from concurrent.futures import wait

import pytest

from raytrain_app.data.streaming import loader


@pytest.fixture(autouse=True)
def node(tmp_path, monkeypatch):
    """Gives each test a node with an empty cache. Calling it moves to another node, and returns that one's cache."""

    def finish_fetching():
        assert not wait(list(loader._under_way), timeout=60).not_done

    def move(name):
        finish_fetching()
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / name))
        return tmp_path / name / "raytrain/shards"

    move("node")
    yield move
    finish_fetching()
