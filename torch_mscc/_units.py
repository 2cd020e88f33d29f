"""Sizes as people type and read them."""

import re
from collections.abc import Iterable

UNITS = ("B", "KiB", "MiB", "GiB")


def parse_bytes(text: str) -> int:
    match = re.fullmatch(r"\s*(\d+(?:\.\d*)?)\s*([kmg]?)(?:i?b|i)?\s*", text, re.IGNORECASE)
    if not match:
        raise ValueError(f"{text!r} is not a size, such as 4096, 16K or 1 MiB")
    return int(float(match[1]) * 1024 ** " kmg".index(match[2].lower() or " "))


def spell_bytes(size: int) -> str:
    power = min(max(size.bit_length() - 1, 0) // 10, len(UNITS) - 1)
    return f"{size / 1024**power:.4g} {UNITS[power]}"


def spell_nodes(sizes: Iterable[int]) -> str:
    """The ranks of each node, as in "4+4"."""
    return "+".join(map(str, sizes))
