checkpoint:
  every_minutes: null
  keep: 1
data:
  sources:
  - path: data/table.parquet
scaling:
  cpus_per_worker: 1
  gpu: false
  workers: 1
task:
  model_args:
    depth: 1
    width: 8
  use: supervised
train:
  batch_size: 8
  log_every: 5
  steps: 18
  validate_every: 5
wandb:
  mode: disabled
