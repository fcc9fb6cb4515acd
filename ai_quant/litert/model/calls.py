"""The names for what goes into a call of a model."""

from collections.abc import Mapping

import numpy as np

Feed = dict[str, np.ndarray]  # values, by the name of an input or an output
Sample = tuple[str, Feed]  # a signature's key, and its inputs
StatePairs = Mapping[str, Mapping[str, str]]  # by a signature's key: from an input to the output that feeds it
