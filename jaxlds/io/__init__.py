"""Conversion between pandas tables and batches or results, and the saving of models."""
