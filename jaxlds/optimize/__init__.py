"""Maximum-likelihood and maximum a posteriori fitting.

One iteration of a fit passes through these modules:

    fit_problem   the entry points that `jaxlds.api` calls
    loop          schedules a batch of runs, and selects the best restart of each fit
    fit_state     one iteration of one run; `convergence` decides its status
    objective     the value, gradient and preconditioner at a point of a `Parameterization`
    learner       `EM` or `Gradient` accepts or rejects that point, and proposes the next
"""
