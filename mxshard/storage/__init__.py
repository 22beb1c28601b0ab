"""mxshard's own file, the readers of checkpoints, and the names in pickles."""
