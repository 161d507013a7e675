"""Linear algebra for Gaussians in factored form, and arithmetic on log-probabilities."""
