"""Splitting by sharded tensors, which the hooks on the root begin and end."""
