"""From the workers' sums to files, the console and wandb, without torch or Ray. Nothing here may stop training."""
