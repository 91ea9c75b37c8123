# A small transformer on bytes. Run from the repository's root.
# Add task.model=distilbert/distilgpt2 to fine-tune that instead.
task:
  use: causal_lm
data:
  sources:
    - path: jobs.generated:orders
train:
  steps: 400
  batch_size: 32
