"""Bounds, ROC summaries and accounting. Imports no torch, Flower or Ray."""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
