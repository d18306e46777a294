"""Reading checkpoints, and matching their keys to a model."""
