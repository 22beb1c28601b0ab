"""The byte-backed weight, the view of masters, their preparation after loading, and their health."""
