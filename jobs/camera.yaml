# The demo's arms, with the goal visible only to a camera.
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
  cpu_workers: 2   # used where there is no GPU
