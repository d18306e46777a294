"""The techniques that run around a block, one to a file."""
