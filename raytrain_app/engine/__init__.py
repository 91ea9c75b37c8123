"""The training loop, on torch alone: it takes batches and a reporting callable, and knows nothing of Ray."""
