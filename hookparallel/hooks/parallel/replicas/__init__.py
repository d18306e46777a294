"""Splitting by replicas: a copy of the model in a thread for each card. It is used only where someone vouches for it."""
