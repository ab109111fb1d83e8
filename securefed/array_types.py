"""Names for the arrays that the causal code passes around."""

from typing import Annotated, Any

import msgspec
import numpy as np
from numpy.typing import NDArray

Matrix = NDArray[np.floating[Any]]
Flags = NDArray[np.bool_]
Indices = NDArray[np.intp]
Position = Annotated[int, msgspec.Meta(ge=0)]
"""Of a variable, in a statistic's parameters."""
