# Trains a model to predict a wave's height and frequency from noisy readings. Run it from the repository's root.
task:
  use: supervised
  loss: huber
  metrics:
    mae: torch.nn.functional:l1_loss
data:
  sources:
    - path: jobs.generated:waves
train:
  epochs: 30
