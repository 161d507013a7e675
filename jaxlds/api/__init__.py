"""The public functions, and the argument checks and batching that they share."""
