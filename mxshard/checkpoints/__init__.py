"""Files of weights: mxshard's own format, and the checkpoints that it reads."""
