"""Averaging and sharding the gradients."""
