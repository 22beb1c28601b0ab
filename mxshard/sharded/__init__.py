"""The exact cast of weights that are cut across ranks."""
