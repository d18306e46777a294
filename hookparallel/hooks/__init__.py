"""What runs during a call, one technique a file."""
