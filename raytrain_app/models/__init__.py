"""The default model of each built-in task. They are plain `nn.Module`s that know nothing of the engine.

- `mlp` holds the `supervised` task's model, and the residual block and time embedding that the others reuse.
- `denoiser` holds the `diffusion` task's model, and `text_to_image` the networks of a pretrained pipeline.
- `transformer` holds the `causal_lm` task's model.
- `policy` holds the `policy` task's model, which reads images with `vision` and instructions with `text`.

Start with `mlp`. Exports and checkpoints store tensors by the names of submodules and buffers, so those names must not
change. Neither must the order in which layers are created, since it decides their initial weights for a seed.
"""
