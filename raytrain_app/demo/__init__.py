"""The built-in demo: simulated arms, and their demonstrations as LeRobot datasets."""

from pathlib import Path

JOB_FILE = Path(__file__).with_name("job.yaml")
PREFIX = "demo:"
