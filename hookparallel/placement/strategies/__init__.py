"""The ways to ask for a placement, one kind to a file."""
