"""Streams, copies and timing, for any kind of device."""
