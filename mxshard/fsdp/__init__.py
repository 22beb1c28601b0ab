"""Quantized all-gathers for FSDP2."""
