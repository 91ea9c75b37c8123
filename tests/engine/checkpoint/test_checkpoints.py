"""Checkpoint files on object storage."""

import pytest
import torch

from raytrain_app.engine.checkpoint import checkpoints
from raytrain_app.utils.storage import Location


def test_a_failed_upload_leaves_earlier_checkpoints_whole(s3):
    folder = Location.of(s3("run/checkpoints"))
    files = checkpoints.CheckpointManager(folder, keep=1)

    def save(step):
        snapshot = checkpoints.Snapshot(tensors={"w": torch.full([3], step)}, values={"state": {"step": step}})
        files.write(snapshot, before_publishing=lambda: None)

    save(1)
    save(2)
    s3.refuse_uploads = True
    with pytest.raises(OSError, match="ACCESS_DENIED"):
        save(3)
    assert checkpoints.read_checkpoint(files.list_resumable()[0]).tensors["w"].tolist() == [2, 2, 2]
    assert len(folder.children()) == 1
