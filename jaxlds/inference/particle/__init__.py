"""Sequential Monte Carlo: particle filters, and smoothing by backward simulation.

The particles are the last axis of every array, of length P.
"""
