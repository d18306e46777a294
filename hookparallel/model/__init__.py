"""Reading a live model. Nothing here decides where anything goes."""
