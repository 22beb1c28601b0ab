"""The options that training takes, the selection of weights, and the report."""
