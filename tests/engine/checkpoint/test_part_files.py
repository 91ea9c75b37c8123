"""The files of a checkpoint's parts and of a split export, against the safetensors library."""

import json

import pytest
import torch
from safetensors.torch import load_file

from raytrain_app import export
from raytrain_app.engine.checkpoint import division
from raytrain_app.errors import JobError
from raytrain_app.model_state import part_files
from raytrain_app.model_state.part_files import copy_pieces_to_host, write_part
from raytrain_app.model_state.part_reader import PartReader
from raytrain_app.model_state.saved import open_saved
from raytrain_app.model_state.shards import RowShard
from raytrain_app.model_state.stored import load_into
from raytrain_app.utils.storage import Location
from raytrain_app.utils.tensor_stream import DamagedTensors
from tests.support import toys

MIB = 1 << 20
REQUIRED_META = {"task": {}, "data": {}, "model": {}, "seed": 0, "step": 1}


def odd_tensors():
    torch.manual_seed(0)
    return {
        "flags": torch.rand(70_001) < 0.5,
        "large": torch.randn(1201, 1001),
        "half": torch.randn(333, 7, 31).bfloat16(),
        "transposed": torch.randn(300, 200).T,
        "expanded": torch.randn(1, 40_000).expand(3, -1),
        "one row": torch.randn(1, 600_000),
        "complex": torch.randn(5, dtype=torch.complex64).conj(),
        "scalar": torch.tensor(7),
        "no rows": torch.zeros(0, 2),
        "no columns": torch.zeros(2, 0),
    }


def write_on_ranks(folder, ranks_tensors):
    """Returns each rank's files."""
    holdings = [division.holdings_of(tensors) for tensors in ranks_tensors]
    parts = [division.own_part(tensors, holdings, rank) for rank, tensors in enumerate(ranks_tensors)]
    return [write_part(folder, rank, copy_pieces_to_host(part), lambda: None) for rank, part in enumerate(parts)]


def open_all(folder, ranks_files):
    return PartReader(folder, {name: file for files in ranks_files for name, file in files.items()}).open_tensors()


@pytest.mark.parametrize("world_size", [1, 3, 7])
def test_any_rows_come_back_from_files_that_the_library_opens(tmp_path, monkeypatch, world_size):
    monkeypatch.setattr(part_files, "FILE_BYTES", 3 * MIB)
    tensors = odd_tensors()
    stored = open_all(Location.of(tmp_path), write_on_ranks(Location.of(tmp_path), [tensors] * world_size))

    torch.testing.assert_close({name: each.read() for name, each in stored.items()}, tensors, rtol=0, atol=0)
    for start, stop in [(0, 1), (260, 263), (399, 1201), (500, 500)]:
        shard = RowShard(torch.zeros(stop - start, 1001, dtype=torch.float64), tensors["large"].shape, start)
        load_into(shard, stored["large"])
        assert torch.equal(shard.local, tensors["large"][start:stop].double())

    files = sorted(tmp_path.iterdir())
    assert max(file.stat().st_size for file in files) < 3 * MIB + 1000
    contents = [load_file(file) for file in files]
    assert torch.equal(torch.cat([each["large"] for each in contents if "large" in each]), tensors["large"])
    written_bytes = sum(tensor.nbytes for each in contents for tensor in each.values())
    assert written_bytes == sum(tensor.nbytes for tensor in tensors.values())


def test_the_ranks_write_equal_shares_and_rank_zero_writes_a_cache_that_differs(tmp_path):
    weights = {str(index): torch.randn(100 * index, 300) for index in range(1, 6)}
    ranks_tensors = [weights | {"cache": torch.full([200 + rank, 100], rank)} for rank in range(4)]
    ranks_files = write_on_ranks(Location.of(tmp_path), ranks_tensors)

    assert torch.equal(open_all(Location.of(tmp_path), ranks_files)["cache"].read(), ranks_tensors[0]["cache"])
    for files in ranks_files[1:]:
        assert sum(file.size for file in files.values()) == pytest.approx(1500 * 300, rel=0.01)


@pytest.mark.parametrize("rows", [[(0, 4), (5, 9)], [(0, 5), (4, 9)], [(0, 4), (4, 8)]])
def test_parts_that_leave_out_or_repeat_rows_are_damaged(tmp_path, rows):
    whole = torch.randn(9, 2)
    ranks_tensors = [{"w": RowShard(whole[start:stop], whole.shape, start)} for start, stop in rows]
    with pytest.raises(DamagedTensors, match="each row of w once"):
        open_all(Location.of(tmp_path), write_on_ranks(Location.of(tmp_path), ranks_tensors))


def test_a_byte_that_changes_after_the_file_was_opened_is_never_returned(tmp_path):
    tensor = torch.randn(3 * MIB // 4)
    stored = open_all(Location.of(tmp_path), write_on_ranks(Location.of(tmp_path), [{"w": tensor}]))["w"]
    (file,) = tmp_path.iterdir()
    data = bytearray(file.read_bytes())
    data[2 * MIB + 500] ^= 1
    file.write_bytes(data)

    assert torch.equal(stored.read(slice(0, MIB // 4)), tensor[: MIB // 4])
    with pytest.raises(DamagedTensors, match="does not match its checksum"):
        stored.read()


def test_a_large_part_goes_to_object_storage_and_back(s3):
    tensors = {str(index): torch.randn(MIB) for index in range(3)}
    folder = Location.of(s3("run/parts"))
    stored = open_all(folder, write_on_ranks(folder, [tensors]))
    toys.assert_identical({name: each.read() for name, each in stored.items()}, tensors)


def test_a_split_export_has_the_usual_index_and_is_verified(tmp_path, monkeypatch):
    monkeypatch.setattr(export, "MAX_FILE_BYTES", 100)
    model = {"a": torch.randn(20), "b": torch.randn(5), "c": torch.randn(30), "d": torch.randn(1)}
    folder = tmp_path / "final"
    export.write_export(Location.of(folder), {"model": model, "ema": {"a": model["a"] + 1}}, REQUIRED_META)

    names = [f"model-0000{number}-of-00003.safetensors" for number in (1, 1, 2, 3)]
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    assert index == {"metadata": {"total_size": 224}, "weight_map": dict(zip(model, names, strict=True))}
    toys.assert_identical({key: load_file(folder / name)[key] for key, name in index["weight_map"].items()}, model)
    saved = open_saved(Location.of(folder))
    assert saved.meta["format_version"] == 4
    assert saved.meta["sha256"].keys() == {*names, "model.safetensors.index.json", "ema.safetensors"}
    toys.assert_identical(export.read_weights(saved.folder, saved.meta, "model"), model)
    ((name, stored),) = saved.read_by_name(torch.device("cpu"), lazy=True).items
    assert torch.equal(stored.read(), model[name] + 1)

    (folder / names[-1]).unlink()
    with pytest.raises(JobError, match=f"{names[-1]} is missing"):
        export.read_weights(saved.folder, saved.meta, "model")
