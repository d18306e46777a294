"""Helpers that know nothing of placing a model."""
