"""Applies a job's `finetune` section to a model, both for training and when an export is loaded."""
