# Trains a small ACT, from LeRobot, on two of the demo's arms. It needs the `lerobot` extra.
task:
  use: lerobot
  policy: act
  policy_args:
    chunk_size: 16
    n_action_steps: 4
    dim_model: 64
    dim_feedforward: 128
    n_heads: 4
    n_encoder_layers: 2
    n_vae_encoder_layers: 1
data:
  sources:
    - {path: "demo:arm2"}
    - {path: "demo:arm3"}
train:
  steps: 600
  batch_size: 64
optim:
  lr: 2.0e-3       # ACT's preset of 1e-5 is meant for 100,000 steps.
  schedule: cosine
  warmup_steps: 30
