"""Short names for the types of NumPy array that the analyses use."""

from typing import Annotated, Any

import msgspec
import numpy as np
from numpy.typing import NDArray

Matrix = NDArray[np.floating[Any]]
Flags = NDArray[np.bool_]
Indices = NDArray[np.intp]
Position = Annotated[int, msgspec.Meta(ge=0)]
"""The index of a variable, as a parameter of a statistic. A site refuses a question with a negative one."""
