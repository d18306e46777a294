"""Splitting by replicas: a copy of the model in a thread for each card. Someone must vouch for it."""
