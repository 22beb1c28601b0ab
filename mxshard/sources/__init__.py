"""A source is a model, sharded or not, or a `ZeroOptimizer`: finding its masters, and spreading them."""
