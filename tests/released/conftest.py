import pytest

from tests.released.release import Copy


@pytest.fixture
def copy(tmp_path):
    return Copy(tmp_path / "release")


@pytest.fixture
def no_ray(monkeypatch):
    """Fails a test whose command tries to start Ray or to join a cluster."""
    monkeypatch.setenv("RAY_ADDRESS", "local")
    monkeypatch.setattr("ray.init", lambda *_, **__: pytest.fail("The command started Ray."))
