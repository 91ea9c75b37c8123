"""The monitor actor, where the metrics of all ranks meet.

`actor` connects the pieces of `telemetry`: it sums the ranks' metrics, writes the run's files and feeds wandb.
`samplers` keeps an OFU sampler on each node that has workers. The monitor only observes a run. Whatever steers a run
goes through `runtime.control`.
"""
