"""Whatever goes wrong, on whichever rank, the weights are those of a plain loop over the clean samples."""

import itertools
from unittest import mock

import numpy as np
import pytest

from raytrain_app.engine.parallel import gradients
from tests.support import toys
from tests.support.ranks import on_ranks

STEPS = 8
CASES = 8


def scenario(seed, world_size):
    """Global batches, their uneven division among the ranks, and each rank's troubles."""
    random = np.random.default_rng([seed, world_size])
    batches, owners, faults = [], [], []
    for step in range(1, STEPS + 1):
        size = int(random.integers(1, 25))
        bad = random.choice(size, random.integers(0, size // 4 + 1), replace=False)
        codes = {int(row): int(random.integers(1, 6)) for row in bad}
        batches.append(toys.make_batch(step, size, codes, int(random.integers(1, 4)), random.choice([0.05, 0.6, 1])))
        owners.append(random.choice(world_size, size, p=random.dirichlet(np.full(world_size, 0.7))))
        fault = {"step": step, "rank": int(random.integers(world_size))}
        if random.random() < 0.3:
            fault |= {"kind": "oom", "phase": str(random.choice(["transfer", "forward", "backward"]))}
            faults.append(fault | ({"above": int(random.integers(1, 4))} if random.random() < 0.5 else {}))
        elif size >= 8 and batches[-1].tokens["left"][owners[-1] == fault["rank"]][:1].any():
            faults.append(fault | {"kind": str(random.choice(["nonfinite_input", "nonfinite_loss", "nonfinite_grad"]))})
    limits = [(int(random.choice([2, 5, 99])), random.choice(["forward", "backward"])) for _ in range(world_size)]
    return batches, owners, faults, limits, [None, 1, 2, 3, 7][random.integers(5)]


def train(seed, world_size, rank):
    batches, owners, faults, limits, micro = scenario(seed, world_size)
    # As a large model has: several buckets, some of them on their way when backward fails, and gloo's ring.
    with mock.patch.multiple(gradients, _BUCKET_MB=[25, 1e-4][seed % 2], _SWAP_BYTES=[10**6, 0][seed // 2 % 2]):
        trainer = toys.make_trainer(train={"micro_batch_size": micro}, guard={"faults": faults})
    limit, phase = limits[rank]

    def small_memory(hidden):
        if len(hidden) > limit and phase == "forward":
            raise toys.oom()
        return toys.FailInBackward.apply(hidden, toys.oom()) if len(hidden) > limit else hidden

    trainer.state.model.interfere = small_memory
    dropped = []
    shares = [batch.take(np.flatnonzero(owner == rank)) for batch, owner in zip(batches, owners, strict=True)]
    for share, upcoming in itertools.pairwise([*shares, None]):
        events = toys.events_of(share, trainer.step(share, upcoming=upcoming))
        dropped += [(index, kind) for kind, action, indices in events if action != "retried" for index in indices]
    return toys.weights_of(trainer), dropped


@pytest.mark.parametrize("world_size", [1, 2, 3, pytest.param(4, marks=pytest.mark.slow)])
def test_any_mix_of_faults_costs_only_the_bad_samples(world_size):
    results = on_ranks(world_size, lambda rank: [train(seed, world_size, rank) for seed in range(CASES)], deadline=120)
    for seed in range(CASES):
        batches, owners, faults, _, _ = scenario(seed, world_size)
        bad = {
            int(index): toys.KINDS[code]
            for batch in batches
            for index, code in zip(batch.tags["index"], batch.inputs["x"][:, 0], strict=True)
            if code
        }
        scripted = {  # a scripted NaN takes the first sample of its rank
            1000 * fault["step"] + int(row): fault["kind"]
            for fault in faults
            for row in np.flatnonzero(owners[fault["step"] - 1] == fault["rank"])[:1]
            if fault["kind"] != "oom"
        }
        dropped = [each for rank in results for each in rank[seed][1]]
        assert sorted(index for index, _ in dropped) == sorted(bad | scripted)
        assert all(kind in (bad.get(index), scripted.get(index)) for index, kind in dropped)
        kept = [batch.take(np.flatnonzero(~np.isin(batch.tags["index"], [*bad, *scripted]))) for batch in batches]
        toys.assert_close(results[0][seed][0], toys.plain_loop(kept))
        for rank in results[1:]:
            toys.assert_identical(rank[seed][0], results[0][seed][0])
