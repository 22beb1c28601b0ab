"""AdamW in few bits, and casting with the optimizer step."""
