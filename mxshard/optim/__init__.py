"""Casting with the optimizer step."""
