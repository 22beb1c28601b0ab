"""Gathering a model's weights, and writing them for an inference engine."""
