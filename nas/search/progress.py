"""Subclass Progress, and pass it as `search(request, progress=...)`, to follow a search."""

from nas.progress import Progress

__all__ = ["Progress"]
