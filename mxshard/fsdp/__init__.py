"""MXFP8 all-gathers for FSDP2."""
