"""A canary's rows as one picture."""

import io
import math

import numpy as np
from matplotlib.image import imsave
from numpy.typing import NDArray

_SIDE, _GAP = 128, 6


def canary_png(images: NDArray[np.float32]) -> bytes:
    """Side by side, from black at the lowest value to white at the highest. All but RGB shows its first channel."""
    longest = max(images.shape[2:])
    stride, zoom = math.ceil(longest / (2 * _SIDE)), max(_SIDE // longest, 1)
    pixels = images[:, [0, 1, 2] if images.shape[1] == 3 else [0, 0, 0], ::stride, ::stride].astype(np.float64)
    pixels = (pixels - pixels.min()) / (np.ptp(pixels) or 1)
    tiles = (255 * pixels).round().astype(np.uint8).repeat(zoom, 2).repeat(zoom, 3).transpose(0, 2, 3, 1)
    spaced = np.pad(tiles, ((0, 0), (0, 0), (0, _GAP), (0, 0)), constant_values=255)
    png = io.BytesIO()
    imsave(png, np.hstack(list(spaced))[:, :-_GAP], format="png", metadata={"Software": None})  # type: ignore[dict-item]
    return png.getvalue()
