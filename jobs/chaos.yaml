# Runs the demo with fault injection. The guard drops only the bad samples, and the run recovers from the killed worker.
task:
  use: policy
data:
  sources:
    - {path: "demo:arm2", weight: 1}
    - {path: "demo:arm3", weight: 1}
    - {path: "demo:arm5", weight: 2}
train:
  steps: 600
  validate_every: 300
checkpoint:
  every: 100
scaling:
  cpu_workers: 2
guard:
  spike_factor: 20
  faults:
    - {step: 50, rank: 1, kind: nonfinite_input, samples: 2}
    - {step: 100, rank: 0, kind: nonfinite_loss}
    - {step: 150, rank: 1, kind: nonfinite_grad}
    - {step: 200, rank: 0, kind: oom, phase: forward}
    - {step: 250, rank: 1, kind: oom, phase: backward}
    - {step: 300, rank: 1, kind: oom, phase: validation}
    - {step: 350, rank: 0, kind: spike}
    - {step: 450, rank: 1, kind: kill}
