"""Choose the range of each activation for samples that calibration has not seen."""
