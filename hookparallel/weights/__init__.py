"""A weight and its scales as one unit; where units rest; checkpoints."""
