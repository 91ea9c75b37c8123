# Trains a transformer whose weights, gradients and optimiser state are divided between two workers, with a NaN and an
# out-of-memory error on the way. Run it from the repository's root. docs/sharding.md explains the settings.
task:
  use: causal_lm
  model_args: {width: 256, depth: 4}
data:
  sources:
    - path: jobs.generated:orders
train:
  steps: 60
  batch_size: 16
scaling:
  workers: 2
  shard: full
guard:
  faults:
    - {kind: nonfinite_grad, step: 20, rank: 0}
    - {kind: oom, step: 40, rank: 1, phase: backward}
