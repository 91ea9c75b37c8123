# Trains one policy on Meta-World's ten MT10 tasks, and scores it in closed loop on goals that it has not seen.
# Record the data first, from the repository's root: python jobs/mt10.py data/mt10
task:
  use: policy
data:
  sources:
    - {path: data/mt10}
evaluate:
  envs:
    - use: jobs.mt10:MetaWorld
      name: reach
      args: {task: reach}
      text: reach the goal
    - use: jobs.mt10:MetaWorld
      name: push
      args: {task: push}
      text: push the puck to the goal
    - use: jobs.mt10:MetaWorld
      name: pick-place
      args: {task: pick-place}
      text: pick up the puck and place it at the goal
    - use: jobs.mt10:MetaWorld
      name: door-open
      args: {task: door-open}
      text: open the door
    - use: jobs.mt10:MetaWorld
      name: drawer-open
      args: {task: drawer-open}
      text: open the drawer
    - use: jobs.mt10:MetaWorld
      name: drawer-close
      args: {task: drawer-close}
      text: close the drawer
    - use: jobs.mt10:MetaWorld
      name: button-press-topdown
      args: {task: button-press-topdown}
      text: press the button from above
    - use: jobs.mt10:MetaWorld
      name: peg-insert-side
      args: {task: peg-insert-side}
      text: insert the peg sideways
    - use: jobs.mt10:MetaWorld
      name: window-open
      args: {task: window-open}
      text: open the window
    - use: jobs.mt10:MetaWorld
      name: window-close
      args: {task: window-close}
      text: close the window
