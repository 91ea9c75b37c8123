"""How the ranks choose a checkpoint together. They divide the work of verifying it, and load nothing before that."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from raytrain_app.engine.checkpoint.agreement import gather_results
from raytrain_app.engine.checkpoint.checkpoints import CheckpointManager, Snapshot, Verified, open_verified, verify
from raytrain_app.engine.checkpoint.storage_access import StorageAccess
from raytrain_app.engine.parallel.group import Group
from raytrain_app.errors import RunFailed
from raytrain_app.model_state.checkpoint_files import DamagedCheckpoint, Manifest, read_manifest
from raytrain_app.model_state.stored import StoredTensor
from raytrain_app.utils.storage import Location


class _Damage(NamedTuple):
    cause: str


def open_newest(
    manager: CheckpointManager, *, group: Group, storage: StorageAccess, warn: Callable[[str], None]
) -> Snapshot | None:
    """Returns the newest undamaged checkpoint, or None. Every rank must call it. Rank 0 warns of each damaged one."""

    def list_folders() -> list[Location]:
        return storage.retry(manager.list_resumable) if group.rank == 0 else []

    # Rank 0 chooses for all ranks, so that they cannot resume from different checkpoints.
    for folder in gather_results(group, "while looking for a checkpoint", list_folders)[0]:
        try:
            return _open_together(folder, group, storage)
        except DamagedCheckpoint as error:
            manager.note_damage(folder)
            if group.rank == 0:
                warn(f"The checkpoint {folder} is damaged ({error}). Falling back to what came before it.")
    return None


def _open_together(folder: Location, group: Group, storage: StorageAccess) -> Snapshot:
    """Raises DamagedCheckpoint on all ranks or on none."""
    when = f"while reading {folder}"
    manifests: list[Manifest] = []

    def verify_share(rank: int) -> Verified | _Damage:
        try:
            manifests.append(storage.retry(partial(read_manifest, folder)))
            share = slice(rank, None, group.world_size)
            return storage.retry(partial(verify, folder, manifests[-1], share))
        except DamagedCheckpoint as error:
            return _Damage(str(error))

    def confirm(rank: int, damage: _Damage) -> None:
        """A node that has lost its mount must not have the run discard checkpoints that are whole."""
        if group.rank == 0 and not isinstance(verify_share(rank), _Damage):
            raise RunFailed(
                f"Rank {rank} cannot read {folder} ({damage.cause}), though rank 0 can. "
                "Check that every node sees the same run.storage, and run the job again."
            )

    def open_snapshot() -> _Damage | None:
        try:
            opened.append(storage.retry(partial(open_verified, folder, manifests[0], verified)))
        except DamagedCheckpoint as error:
            return _Damage(str(error))
        return None

    shares = gather_results(group, when, partial(verify_share, group.rank))
    for rank, share in enumerate(shares):
        if isinstance(share, _Damage):
            if rank:
                gather_results(group, when, partial(confirm, rank, share))
            raise DamagedCheckpoint(share.cause)
    verified = [share for share in shares if isinstance(share, Verified)]
    opened: list[Snapshot] = []
    for damage in filter(None, gather_results(group, when, open_snapshot)):
        raise DamagedCheckpoint(damage.cause)
    return _reading_through_outages(opened[0], storage)


def _reading_through_outages(snapshot: Snapshot, storage: StorageAccess) -> Snapshot:
    def patient(tensor: StoredTensor) -> StoredTensor:
        return replace(tensor, read_elements=lambda *span: storage.retry(partial(tensor.read_elements, *span)))

    tensors = snapshot.tensors.items()
    return replace(
        snapshot, tensors={name: patient(each) if isinstance(each, StoredTensor) else each for name, each in tensors}
    )
