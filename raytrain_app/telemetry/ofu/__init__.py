"""Measures overall FLOP utilisation (OFU): tensor activity x clock / maximum clock, from the GPUs' own counters.

Start at `sampler`. Each node runs one `OfuSampler`, which takes samples from the first back end that works. The monitor
hands all nodes' samples to the `OfuAggregator` in `aggregator`, which turns them into metrics.

A back end is a generator of samples that raises `BackendUnavailable` when it cannot measure. The one in `nvml` calls
NVIDIA's library. The two in `programs` parse what NVIDIA's programs print, which `subprocess_output` reads for them.
`devices` defines the types that all of these use. docs/gpu.md lists the settings and the metrics.
"""
