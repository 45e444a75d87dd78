"""Address space that takes no memory until it is written."""

import mmap
from contextlib import suppress


def reserve(size: int, huge_pages: bool = False) -> mmap.mmap:
    """Zero-filled. Without `huge_pages`, a write costs one small page on any system."""
    region = mmap.mmap(-1, max(size, 1), mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with suppress(AttributeError, OSError):  # Only Linux, and not every build of it.
        region.madvise(mmap.MADV_HUGEPAGE if huge_pages else mmap.MADV_NOHUGEPAGE)
    return region
