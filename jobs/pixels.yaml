# Presses a button that only a camera shows, in Meta-World. The state holds just the hand's position and the gripper.
# docs/cameras.md has the result, and the overrides that take the camera away. Record the demonstrations first:
#   export MUJOCO_GL=egl
#   python jobs/mt10.py data/button --tasks button-press-topdown --camera corner4 --image-size 64 --robot-only
task:
  use: policy
  image_size: 64
data:
  sources:
    - {path: data/button, cameras: [corner4]}
train:
  steps: 1000
  batch_size: 32
  validate_every: 500
evaluate:
  envs:
    - use: jobs.mt10:MetaWorld
      args: {task: button-press-topdown, camera: corner4, image_size: 64, robot_only: true}
      episodes: 50
scaling:
  cpu_workers: 1   # This applies only when there is no GPU.
