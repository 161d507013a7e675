"""Inference for linear Gaussian models with regimes: an `SLDS`, or an `LDS` with mixtures.

With s[t] the joint regime, which combines the chain's regime and the components of all mixtures::

    s[t] ~ P(s[t] | s[t-1])
    z[t] ~ N(A[s[t]] z[t-1] + b[s[t]], Q[s[t]])
    y[t] ~ N(C[s[t]] z[t] + d[s[t]], R[s[t]])

The exact posterior is a mixture with one Gaussian for each path of regimes. `moment_matching` and
`smoother` approximate it by one Gaussian per regime, and `variational` by a product of two chains.
"""
