"""Only one running driver may write to a folder."""

import pytest

from raytrain_app.errors import JobError
from raytrain_app.runfolder import lock
from raytrain_app.utils.storage import Location


@pytest.mark.parametrize("storage", ["disk", "s3"])
def test_two_live_runs_cannot_use_one_folder(tmp_path, storage, request, monkeypatch):
    monkeypatch.setattr(lock, "_RENEW_S", 0.1)
    if storage == "s3":
        s3 = request.getfixturevalue("s3")
        folder = Location.of(s3("run"))
    else:
        folder = Location.of(tmp_path / "run")
    with lock.lock_folder(folder), pytest.raises(JobError, match="still going"), lock.lock_folder(folder):
        pass
    with lock.lock_folder(folder) as taken_over:
        assert not taken_over.is_set()


def test_a_dead_runs_lease_is_taken_over_and_a_holder_notices_a_takeover(s3, monkeypatch):
    monkeypatch.setattr(lock, "_RENEW_S", 0.1)
    monkeypatch.setattr(lock, "_STALE_S", 0.3)
    folder = Location.of(s3("run"))
    (folder / ".lease").write_bytes(b"a dead run")
    with lock.lock_folder(folder) as taken_over:
        # A renewal that is under way can overwrite the other run's lease, so that lease is written repeatedly.
        for _ in range(50):
            (folder / ".lease").write_bytes(b"another run")
            if taken_over.wait(0.2):
                break
        assert taken_over.is_set()
