"""The Python API of `nas cache`, which `nas.data.disk_cache` implements."""

from nas.data.disk_cache import evict
from nas.data.disk_cache import list_entries as entries

__all__ = ["entries", "evict"]
