"""Products on FP8 tensor cores, and the choice of the layers that use them."""
