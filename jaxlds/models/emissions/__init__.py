"""Families of non-Gaussian emission distributions, one in each module, and their base class."""
