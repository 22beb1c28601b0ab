"""Recipes and block geometry: integers only."""
