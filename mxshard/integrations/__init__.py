"""One adapter for each training framework. Each imports its framework, so import only the one that you use."""
