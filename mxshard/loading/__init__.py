"""`from_pretrained`: transformers loads a model, and its large weights arrive as bytes."""
