"""Diagnostics of a fit: standard errors, information criteria and tests of the residuals."""
