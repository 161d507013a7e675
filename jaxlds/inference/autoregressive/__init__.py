"""Inference for autoregressive HMMs whose lags may be missing.

Given the regimes, the missing lags are latent Gaussian variables. `lags` filters them, `histories`
does so for each history of recent regimes, and `particle` for each particle. `gaps` finds out
whether the data need any of that.
"""
