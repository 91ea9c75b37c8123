"""The built-in demo: simulated robot arms, and their demonstrations as LeRobot datasets.

Start at `arms`, which has the simulator and a scripted expert. `dataset` writes the expert's demonstrations when a job
first names a source such as `demo:arm3`. `camera` renders the images of the sources that end in `-camera`.
`closed_loop` scores a trained policy by letting it control an arm. job.yaml is the demo's job.
"""

from pathlib import Path

JOB_FILE = Path(__file__).with_name("job.yaml")
# A source whose path starts with this is one of the demo's datasets.
PREFIX = "demo:"
