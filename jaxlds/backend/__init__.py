"""Compile a plain JAX function of one sequence to native code for a batch.

This package is independent of state-space models, and no other package refers to XLA, LLVM or
SIMD lanes.
"""

from jaxlds.backend.batch_axis import count_sequences, map_sequences
from jaxlds.backend.dispatch import dispatch_batch
from jaxlds.backend.fusion import fuse_operations
from jaxlds.backend.intrinsics import (
    all_in_group,
    any_in_group,
    is_constant,
    limit_steps,
    mark_sparse,
    max_in_group,
    straight_through,
)
from jaxlds.backend.kernel import call_kernel, clear_caches, compile_batch
from jaxlds.backend.programs import JittedFunction, can_use_programs, jit
from jaxlds.backend.targets import count_parallel_sequences, is_on_cpu
from jaxlds.backend.tracing import is_checking_leaks, is_transformed, standard_numerics

__all__ = [
    "JittedFunction",
    "all_in_group",
    "any_in_group",
    "call_kernel",
    "can_use_programs",
    "clear_caches",
    "compile_batch",
    "count_parallel_sequences",
    "count_sequences",
    "dispatch_batch",
    "fuse_operations",
    "is_checking_leaks",
    "is_constant",
    "is_on_cpu",
    "is_transformed",
    "jit",
    "limit_steps",
    "map_sequences",
    "mark_sparse",
    "max_in_group",
    "standard_numerics",
    "straight_through",
]
