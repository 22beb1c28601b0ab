"""A decoder layer as a few autograd nodes, around the attention that the model itself computes."""
