"""ZeRO with MXFP8 all-gathers."""
