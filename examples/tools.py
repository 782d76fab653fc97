"""Tools of your own. Each function here is one, and its docstring and types describe it.

nanochat chat RUN --tools examples/tools.py
"""

import zlib


def stock(item: str) -> int:
    """Counts how many of an item are in the warehouse."""
    return zlib.crc32(item.lower().encode()) % 90 + 10
