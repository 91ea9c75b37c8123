run:
  name: chat
  storage: /tmp/raytrain-v2/runs
  seed: 0
  init_from: null
task:
  use: causal_lm
  model: data/model
  model_args: {}
  tokenizer: null
  vocab_size: null
  max_length: null
  train_on: auto
data:
  validation: 0.1
  cache: null
  sources:
  - path: /tmp/raytrain-v2/data/chats.jsonl
    name: chats.jsonl
    embodiment: chats.jsonl
    weight: null
    state: [observation.state]
    action: [action]
    cameras: []
    stride: 1
    relative: auto
    angles: auto
    episodes: null
    instructions: auto
    split: train
    args: {}
train:
  steps: 4
  epochs: null
  batch_size: 8
  micro_batch_size: null
  precision: auto
  tf32: true
  compile: false
  loss_scale: 65536.0
  ema_decay: null
  log_every: 2
  validate_every: 3
optim:
  name: adamw
  lr: 5.0e-05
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
  every_minutes: auto
  keep: 3
scaling:
  workers: auto
  cpu_workers: 1
  cpus_per_worker: null
  gpu: auto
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
  mode: auto
  project: raytrain
  group: null
  log_artifacts: false
  config: {}
