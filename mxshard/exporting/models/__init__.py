"""What a loader expects of each kind of model."""
