"""The progress bar, and fits that are interrupted."""

import itertools
import signal
import sys

import chex
import jax
import numpy as np
import pytest
from examples import NOISE_ONLY, create_local_level

import jaxlds as jl
from jaxlds.api import chunking, supervision

MODEL = create_local_level(q=30.0, r=0.01).constrain(NOISE_ONLY)
RNG = np.random.default_rng(0)
YS = RNG.normal(size=(200, 20, 1)).cumsum(1) + RNG.normal(size=(200, 20, 1))


@pytest.fixture(autouse=True)
def use_one_iteration_per_slice(monkeypatch):
    monkeypatch.setattr(supervision, "SLICE_SECONDS", 0)
    monkeypatch.setattr(supervision, "QUIET_SECONDS", 0)
    monkeypatch.setattr(chunking, "WORKING_BYTES", 650_000)


@pytest.fixture(autouse=True)
def use_default_interrupt_handler():
    """A shell starts its background jobs with interrupts ignored."""
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous_handler)


def interrupt_after(monkeypatch, *slice_numbers):
    show, count = supervision._ProgressBar.show, itertools.count(1)

    def show_then_interrupt(*args):
        show(*args)
        if next(count) in slice_numbers:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(supervision._ProgressBar, "show", show_then_interrupt)


def test_a_pooled_fit_resumes_exactly(monkeypatch):
    expected = jl.fit(MODEL, YS[0]).check()
    interrupt_after(monkeypatch, 3, 5)
    with pytest.raises(KeyboardInterrupt) as first:
        jl.fit(MODEL, YS[0])
    partial_fit = first.value.fit
    assert partial_fit.status == jl.Status.INTERRUPTED and partial_fit.steps == 2
    assert partial_fit.log_likelihood == expected.history[2]
    np.testing.assert_allclose(
        jl.log_likelihood(partial_fit.model, YS[0]), partial_fit.log_likelihood
    )
    with pytest.raises(jl.Interrupted) as second:
        first.value.resume()
    assert second.value.fit.steps == 4
    chex.assert_trees_all_equal(second.value.resume(), expected)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_batch_in_chunks_resumes_exactly(monkeypatch, capsys):
    expected = jl.fit_each(MODEL, YS, progress=True)
    assert "/200" in capsys.readouterr().err
    interrupt_after(monkeypatch, 12)
    with pytest.raises(jl.Interrupted) as interruption:
        jl.fit_each(MODEL, YS)
    partial_fit = jax.device_get(interruption.value.fit)
    has_finished, is_pending = (
        partial_fit.status != jl.Status.INTERRUPTED,
        np.isnan(partial_fit.log_likelihood),
    )
    assert is_pending.any() and not has_finished[is_pending].any() and not is_pending.all()
    assert (partial_fit.model.dynamics.cov[is_pending] == 30).all()
    assert (partial_fit.log_likelihood[has_finished] == expected.log_likelihood[has_finished]).all()
    chex.assert_trees_all_equal(interruption.value.resume(), expected)


def test_progress_bar_is_shown_by_default_only_in_terminals_and_notebooks(monkeypatch, capsys):
    def shows_bar(**options):
        jl.fit(MODEL, YS[0], **options)
        return "objective" in capsys.readouterr().err

    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    assert not shows_bar() and shows_bar(progress=True)
    with monkeypatch.context() as notebook:
        notebook.setitem(sys.modules, "ipykernel", None)
        assert shows_bar()
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert shows_bar() and not shows_bar(progress=False)
    traced = jax.make_jaxpr(lambda y: jl.fit(MODEL, y, progress=True))(YS[0])
    assert "callback" not in str(traced) and not capsys.readouterr().err
