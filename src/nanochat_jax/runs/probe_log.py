"""Sorts the readings of probes, whose keys are such as `blocks.3.attention.entropy/mean`."""

import re
from collections import defaultdict
from typing import TypeVar

T = TypeVar("T")


def by_layer(readings: dict[str, T]) -> tuple[dict[str, dict[int, T]], dict[str, T]]:
    """Those inside the layers, by the rest of the key and then by the layer; and the others."""
    inside: dict[str, dict[int, T]] = defaultdict(dict)
    outside = {}
    for key, value in readings.items():
        if match := re.fullmatch(r"blocks\.(\d+)[./](.*)", key):
            inside[match[2]][int(match[1])] = value
        else:
            outside[key] = value
    return dict(inside), outside
