# Trains the task and the model in jobs/own_task.py. Run it from the repository's root, so that `jobs` can be imported.
task:
  use: jobs.own_task:WaveTask
  label_weight: 0.5
data:
  sources:
    - path: jobs.generated:waves
train:
  epochs: 30
optim:
  lr: 3e-3
