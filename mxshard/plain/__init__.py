"""A model that is not sharded, alone or under DDP. Its parameters stay the masters, and no bytes travel."""
