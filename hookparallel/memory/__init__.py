"""The one owner of bytes: where weights rest, pinned RAM and prefetch buffers."""
