run:
  name: trial-002
  storage: /tmp/raytrain-v1/runs/sweep
  seed: 0
  init_from: null
task:
  use: supervised
  model: null
  model_args:
    depth: 1
    width: 8
  metrics: {}
  loss: mse
data:
  validation: 0.1
  cache: /tmp/raytrain-v1/runs/.cache
  sources:
  - path: /tmp/raytrain-v1/data/table.parquet
    name: table.parquet
    embodiment: table.parquet
    weight: null
    state: [observation.state]
    action: [action]
    cameras: []
    stride: 1
    relative: auto
    episodes: null
    split: train
    args: {}
train:
  steps: 18
  epochs: null
  batch_size: 8
  micro_batch_size: null
  precision: auto
  tf32: true
  compile: false
  loss_scale: 65536.0
  ema_decay: 0.9999
  log_every: 5
  validate_every: 5
optim:
  name: adamw
  lr: 0.02
  weight_decay: 0.0
  schedule: cosine
  warmup_steps: null
  clip_norm: 1.0
guard:
  policy: drop_samples
  max_consecutive_skips: 100
  warn_drop_rate: 0.05
  max_drop_rate: 0.5
  spike_factor: null
  window: 100
  faults: []
checkpoint:
  every: null
  every_minutes: null
  keep: 1
scaling:
  workers: 1
  cpu_workers: 1
  cpus_per_worker: 1
  gpu: false
  max_failures: 3
  hang_timeout_s: 300.0
  wait_timeout_s: 1800.0
ofu:
  backend: auto
  interval_s: 5.0
  warmup_steps: 5
  max_clock_mhz: null
  peak_tflops: null
wandb:
  mode: disabled
  project: raytrain
  group: sweep
  log_artifacts: false
  config: {}
