"""A fork copies an entry for each page, so that of a process with torch takes a third as long on huge pages."""

import ctypes
import sys

import psutil

# Linux 6.1 has it. An older one refuses, and its forks stay as they are.
_MADV_COLLAPSE = 25
_HUGE_PAGE = 2**21


def move_to_huge_pages() -> None:
    """Only memory that is mostly in use, since the gaps in a huge page are filled."""
    if sys.platform != "linux":
        return
    for region in psutil.Process().memory_maps(grouped=False):
        if region.path in ("[anon]", "[heap]") and 2 * region.anonymous >= region.size >= _HUGE_PAGE:
            start = int(region.addr.partition("-")[0], 16)
            ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(region.size), _MADV_COLLAPSE)
