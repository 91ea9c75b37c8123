"""The default models: plain `nn.Module`s."""
