# Three simulated planar arms learn to reach for goals. `raytrain demo` runs this job.
task:
  use: policy
data:
  sources:
    - {path: "demo:arm2", weight: 1}
    - {path: "demo:arm3", weight: 1}
    - {path: "demo:arm5", weight: 2}
train:
  steps: 1500
  validate_every: 250
scaling:
  cpu_workers: 2   # used where there is no GPU
