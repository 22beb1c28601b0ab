"""One file for each layout of an export."""
