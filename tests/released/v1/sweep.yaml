job: job.yaml
name: sweep
space:
  optim.lr:
    grid:
    - 0.001
    - 0.02
