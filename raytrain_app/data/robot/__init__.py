"""Turns a robot's stored episodes into a policy's samples. Start reading at `chunks`.

- `chunks` builds each batch: a frame's state and images, and the chunk of actions that follows it.
- `statistics` describes each embodiment once, before training, as a `Robot`: its normalisation, its relative action
  dimensions, its cameras and its rate. `normalise` fits the centres and the scales for it.
- `cameras` decodes each camera once into a store of small JPEGs, and reads them back for `chunks`.

The files themselves are read by `formats.lerobot` and `formats.video`.
"""
