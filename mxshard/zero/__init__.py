"""ZeRO with quantized all-gathers."""
