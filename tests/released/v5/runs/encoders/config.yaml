run:
  name: encoders
  storage: /tmp/raytrain-v5/runs
  seed: 0
  init_from: null
  storage_timeout_s: 3600.0
task:
  use: policy
  model: null
  model_args:
    width: 8
    depth: 1
    encoder: data/resnet
    train_encoder: true
    text_encoder: data/bert
  horizon: 2
  objective: flow
  modes:
    policy: 1.0
  history: 0
  image_history: 1
  image_size: 24
  normalisation: mean_std
  token: value
  context_dropout: 0.1
  time_power: 3.0
  loss_weighting: uncertainty
  sampling_steps: 8
  temperature: 0.5
  scored_rows: 4096
data:
  validation: 0.1
  cache: null
  local_cache_gb: null
  image_size: null
  resize: null
  augment:
    crop: 1.0
    flip: false
    colour: 0.0
  transform: null
  class_names: null
  sources:
  - path: /tmp/raytrain-v5/data/camera
    name: camera
    embodiment: bot
    weight: null
    state: [observation.state]
    action: [action]
    cameras: [observation.images.top]
    stride: 1
    relative: auto
    angles: auto
    episodes: null
    instructions: auto
    split: train
    args: {}
    columns: {}
    cache: true
    shuffle_shards: null
finetune:
  freeze: []
  lora: null
  frozen_dtype: auto
  moved: {}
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
  validate_every: 4
  gradient_checkpointing: false
  early_stopping: null
optim:
  name: sgd
  lr: 0.05
  weight_decay: 0.0
  args: {}
  groups:
  - match: vision.backbone.*
    lr: 5.0e-05
    weight_decay: null
    optimizer: null
  schedule: cosine
  warmup_steps: null
  decay_steps: null
  min_lr: 0.0
  clip_norm: 1.0
guard:
  policy: drop_samples
  max_consecutive_skips: 100
  warn_drop_rate: 0.05
  max_drop_rate: 0.5
  spike_factor: null
  window: 100
  max_loss_rise: 10.0
  max_rollbacks: 0
  rollback_lr_factor: 0.5
  faults: []
checkpoint:
  every: null
  every_minutes: auto
  keep: 3
  monitor: val/loss
  mode: min
evaluate:
  every: null
  envs: []
scaling:
  workers: auto
  cpu_workers: 1
  cpus_per_worker: null
  loaders: null
  gpu: auto
  shard: none
  blocks: []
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
callbacks: []
ray_callbacks: []
tensorboard: false
