"""The ways to ask for a placement, one to a file."""
