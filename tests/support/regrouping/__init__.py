"""A run of the engine whose workers are killed at chosen collectives, with a small coordinator in place of Ray."""
