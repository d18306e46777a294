"""The backend for ComfyUI node packs. Importing it does not import ComfyUI."""

from .patcher import place, report

__all__ = ["place", "report"]
