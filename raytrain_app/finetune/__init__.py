"""Applies a job's `finetune` section to a model, both for training and when an export is loaded.

`adapt.py` freezes weights and adds adapters, `frozen.py` holds the frozen weights in a narrower type, and `notes.py`
has the warnings about them. What is stored of such a model is the business of `model_state/base/`.
"""
