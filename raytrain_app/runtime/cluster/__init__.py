"""What every process of a run needs from the Ray cluster.

`connection` joins a cluster or starts a local one. `demand` turns the job's `scaling` keys into a number of workers and
their resources, and `capacity` reserves room for those workers. `nodes` names the node that a process runs on, and
`ray_data` runs functions as Ray Data tasks.
"""
