"""The kernels of a fused decoder layer that lie between its products."""
