# Trains a conditional diffusion model to remove noise from images. Run it from the repository's root.
task:
  use: diffusion
  noise_schedule: cosine
  clip: 1.0
  model_args: {learn_variance: true}
data:
  sources:
    - path: jobs.generated:discs
train:
  steps: 600
  batch_size: 32
optim:
  lr: 3e-3
