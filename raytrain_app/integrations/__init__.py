"""The only package that imports optional libraries such as transformers, peft, diffusers, lerobot and gymnasium.

Each library is imported inside the function that needs it, so a job that does not use it runs without it.
"""
