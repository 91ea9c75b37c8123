"""From sources to batches, on numpy and pyarrow alone: sources -> store -> plan(seed, step) -> batch."""
