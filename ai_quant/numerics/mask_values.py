"""The numbers that models use in place of infinity, as in attention masks and in padding before a max pool."""

# From this magnitude on, a constant stands for infinity. The smallest in common use is BERT's, -10000.
MASK_MAGNITUDE = 1e4
# A masked score is a mask value plus a score, so it can lie somewhat above the mask value itself.
MASKED_SCORE_BELOW = -0.9 * MASK_MAGNITUDE
# The mask value of the samples that we make ourselves.
SYNTHETIC_MASK_VALUE = -1e9
# A range that reaches this far gets no scale. Ordinary activations can pass MASK_MAGNITUDE, but never this.
UNBOUNDED = 1e30
