"""Code that runs in Ray Train's controller actor. None of it imports torch there, which would slow every start.

`backend` leaves the process group to the workers. `callbacks` passes on what the controller sees: it tells the monitor
when the workers have reported, and the driver when a worker has started or raised. `user_callbacks` runs the job's
`ray_callbacks`, which may import what they like.
"""
