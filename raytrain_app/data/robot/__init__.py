"""Turns a robot's stored episodes into a policy's samples. Start reading at `chunks`.

- `chunks` builds each batch: a frame's state and images, and the chunk of actions that follows it.
- `statistics` describes each embodiment once, before training, as a `Robot`: its normalisation, its relative action
  dimensions, its cameras and its rate. `frames` samples the rows for it, `normalise` fits the centres and the scales,
  `seen` lists the instructions and the missing frames of the training rows, and `earlier` keeps what the
  weights of an earlier run have learnt.
- A position in a vector says nothing of what is stored there. `names` reads what the dataset calls each dimension,
  `counterparts` finds the part of the state that each action dimension commands, `angles` and `rotations` find the
  values that jump while the robot does not. `pooling` checks that the sources of one embodiment agree by
  their names, and `comparison` that they agree by their values.
- `needs_history` finds the robots whose few episodes cannot be learnt from one state alone.
- `cameras` decodes each camera once into a store of small JPEGs, and reads them back for `chunks`.

The files themselves are read by `formats.lerobot` and `formats.video`.
"""
