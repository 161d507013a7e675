"""Patches that override the dispatch of the Kalman kernels."""

import contextlib

import pytest

from jaxlds import backend
from jaxlds.inference.kalman import dispatch, sparse
from jaxlds.inference.kalman.system import System


@contextlib.contextmanager
def patch_kernels():
    """Yield a `MonkeyPatch` that affects exactly the kernels that are traced in the context."""
    backend.clear_caches()
    with pytest.MonkeyPatch.context() as patch:
        # This bypasses the caches of the inference functions.
        patch.setattr(backend.tracing, "is_checking_leaks", lambda: True)
        yield patch
    backend.clear_caches()


@contextlib.contextmanager
def force_update_form(form):
    """Use the `UpdateForm` `form`, without observation reduction or the sparse path."""
    calls = []
    with patch_kernels() as patch:
        patch.setattr(System, "choose_form", lambda system: calls.append(form) or form)
        patch.setattr(System, "is_wide", False)
        patch.setattr(dispatch, "_may_reach_steady_state", lambda *args: False)
        patch.setattr(sparse, "is_applicable", lambda *args: False)
        yield
    assert calls, f"No kernel was traced with {form}"
