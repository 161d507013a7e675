"""Blocks, models and constraints, and the flat forms of a model that inference methods read."""
