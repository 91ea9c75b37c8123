# Trains a small transformer on text, with bytes as tokens. Run it from the repository's root.
# Add task.model=distilbert/distilgpt2 to fine-tune that model instead.
task:
  use: causal_lm
data:
  sources:
    - path: jobs.generated:orders
train:
  steps: 400
  batch_size: 32
