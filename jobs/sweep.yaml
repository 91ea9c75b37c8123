# Tunes the demo's learning rate and batch size. `raytrain sweep jobs/sweep.yaml` starts the sweep, or resumes it.
job: jobs/demo.yaml
name: lr-search
metric: val/loss
mode: min
samples: 8
max_concurrent: 1
scheduler: asha
space:
  optim.lr: {loguniform: [1.0e-4, 1.0e-2]}
  train.batch_size: {choice: [64, 128]}
