# Trains the demo's three arms, with the goal visible to a camera and not part of the state.
task:
  use: policy
  image_size: 48
data:
  sources:
    - {path: "demo:arm2-camera", cameras: [top]}
    - {path: "demo:arm3-camera", cameras: [top]}
    - {path: "demo:arm5-camera", cameras: [top]}
train:
  steps: 1500
  batch_size: 64
  validate_every: 500
scaling:
  cpu_workers: 2   # This applies only when there is no GPU.
