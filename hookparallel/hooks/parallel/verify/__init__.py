"""Telling whether a split gives what the model itself would."""
