"""Kernels of FP8 products. A GEMM reads both of its operands along the summed dimension.

Sides are padded with zeros as `tensors/operands.py` says. No kernel is specialised on the count of tokens.
"""
