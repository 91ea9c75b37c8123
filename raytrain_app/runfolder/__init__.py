"""A run's folder: who may write to it, and whether a job may continue what is in it."""
