"""Splitting one sample's tokens."""
