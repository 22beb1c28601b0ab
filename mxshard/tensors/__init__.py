"""Whole tensors on one device: planes, the torch twin of the kernels, GEMMs and the other quantizers."""
