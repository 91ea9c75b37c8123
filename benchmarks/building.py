"""The memory and the time that one rank takes to build its rows of a model, beside those of building it whole.

Each build runs in a process of its own, and the rows of the two are compared bit for bit. The memory is the most that
the build adds to the process's private pages, sampled every 5 ms. That leaves out the pages of a mapped file of
weights, which all workers on a machine share and which the kernel can drop. It needs Linux.

    python -m benchmarks.building HuggingFaceTB/SmolLM2-1.7B fresh
"""

import hashlib
import multiprocessing
import sys
import threading
import time
from functools import partial
from types import SimpleNamespace
from typing import Any

import psutil
import torch
from torch import nn

from raytrain_app.core.contract import seed_everything
from raytrain_app.engine.sharded_build import build_deferred, take_rows
from raytrain_app.integrations import causal_models
from raytrain_app.model_state.shards import rows_of_rank
from raytrain_app.models.transformer import Transformer

_GROUP: Any = SimpleNamespace(rank=3, world_size=8)
_GIB = 2**30


def make_model(name: str) -> nn.Module:
    seed_everything(0)
    if name == "fresh":
        return Transformer(vocab_size=32_000, width=2048, depth=16, heads=16)
    return causal_models.load_model(name)


def private_bytes() -> int:
    memory = psutil.Process().memory_info()
    return memory.rss - memory.shared


def build(name: str, is_deferred: bool) -> tuple[str, str]:
    """Returns a line of figures, and a hash of the rank's rows."""
    if name != "fresh":
        with torch.device("meta"):
            causal_models.from_config(causal_models.load_config(name, {}))
    build_deferred(partial(nn.Linear, 1024, 1024), lambda model: None)
    samples = [private_bytes()]

    def sample() -> None:
        while True:
            samples.append(private_bytes())
            time.sleep(0.005)

    threading.Thread(target=sample, daemon=True).start()
    started_at = time.process_time()
    if is_deferred:
        finish = partial(take_rows, device=torch.device("cpu"), group=_GROUP)
        built, notes = build_deferred(partial(make_model, name), finish)
        assert not notes, notes
        rows = [shard.local for shard in built.rows.values()]
    else:
        parameters = make_model(name).parameters()
        rows = [each.detach()[rows_of_rank(len(each), _GROUP.rank, _GROUP.world_size)] for each in parameters]
    figures = f"{(max(samples) - samples[0]) / _GIB:.2f} GiB, {time.process_time() - started_at:.0f} s of CPU time"
    digest = hashlib.sha256()
    for tensor in rows:
        digest.update(tensor.numpy().data)
    return figures, digest.hexdigest()


def main(*names: str) -> None:
    with multiprocessing.get_context("fork").Pool(1, torch.set_num_threads, [1], maxtasksperchild=1) as pool:
        for name in names:
            whole, expected = pool.apply(build, (name, False))
            deferred, digest = pool.apply(build, (name, True))
            verdict = "the same bits" if digest == expected else "OTHER BITS"
            print(f"{name}: whole {whole}; one of {_GROUP.world_size} ranks {deferred}; {verdict}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
