"""Exact inference in a linear dynamical system.

    z[t + 1] = A z[t] + b + N(0, Q),    y[t] = C z[t] + d + N(0, R)

A call passes down these modules:

    method                  `Kalman`: converts a model and its data to a `System`
    kernels                 attaches derivatives, from `score`, `means` or `sensitivity`
    dispatch                selects a fast path: `sparse`, `observation_reduction`, `parallel`,
                            `steady_state`; and `augmentation` for ill-conditioned diffuse states
    moments, score_kernel   the kernels, which are subclasses of `kernel.Kernel`
    smoother, score         the backward recursions
    forward, update         the filter, and its measurement update

Covariances are `UDFactor`s; `linalg.ud_factor` defines their *components* and *loadings*. The
*deviance* is minus twice a log-density. In shapes, d is the number of diffuse states.
"""
