"""The manual's examples run, its links resolve, and its API page matches the signatures."""

import inspect
import operator
import pathlib
import re

import jax
import matplotlib
import pytest

import jaxlds as jl

matplotlib.use("Agg")
ROOT = pathlib.Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# On the other pages, optimising the machine code takes longer than it saves.
LONG_RUNNING_PAGES = ("nonlinear", "scaling")


def collect_examples():
    """Yield one program per page, except for embedding.md, whose blocks are independent."""
    for page in PAGES:
        blocks = re.findall(r"```python\n(.*?)```", page.read_text(), re.S)
        marks = [pytest.mark.optimised] if page.stem in LONG_RUNNING_PAGES else []
        if page.stem == "embedding":
            names = ["flax.nnx", "equinox", "numpyro", "jax"]
            for name, code in zip(names, blocks, strict=True):
                yield pytest.param(code, name, id=f"embedding-{name}", marks=marks)
        elif blocks:
            yield pytest.param("\n".join(blocks), "jax", id=page.stem, marks=marks)


@pytest.mark.parametrize("code, library", list(collect_examples()))
def test_examples_run_and_their_fits_converge(code, library, tmp_path, monkeypatch):
    # Some releases of Flax fail to import on a newer JAX.
    pytest.importorskip(
        library, exc_type=ImportError if library == "flax.nnx" else ModuleNotFoundError
    )
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": __name__}
    with jax.enable_x64(False), jax.numpy_rank_promotion("allow"):
        exec(code, namespace)
    assert all(x.converged.all() for x in namespace.values() if isinstance(x, jl.Fit))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_link_targets_and_anchors_exist(page):
    text = re.sub(r"```.*?```", "", page.read_text(), flags=re.S)
    for path, anchor in re.findall(r"\]\(([\w./]*)#?([\w-]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w ]", "", x).lower().replace(" ", "-") for x in headings]


def test_api_page_has_every_name_and_signature():
    text = (ROOT / "docs" / "api.md").read_text()
    names = jl.__all__ + [
        f"{x}.{name}" for x in ("extend", "plot", "structural") for name in getattr(jl, x).__all__
    ]
    assert set(names) <= set(re.findall(r"`([\w.]+)", text))
    for name, parameter_list in re.findall(r"`(\w[\w.]*)\((.*?)\)`", text):
        if name not in names:
            continue
        documented = inspect.signature(eval(f"lambda {parameter_list}: None")).parameters
        actual = inspect.signature(operator.attrgetter(name)(jl)).parameters
        assert actual.keys() - documented.keys() <= {
            "inputs",
            "method",
            "constraints",
            "channel_names",
            "input_names",
            "restarts",
            "ranks",
        }
        assert {key: x.default for key, x in documented.items()} == {
            key: actual[key].default for key in documented
        }
