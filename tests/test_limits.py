"""An oversized request raises before any computation, and the error cites a documented limit."""

import io
import pathlib
import zipfile

import jax
import numpy as np
import pytest
from examples import create_local_level

import jaxlds as jl
from jaxlds import structural
from jaxlds.api import chunking, limits

KEY, MODEL, Y = jax.random.key(0), create_local_level(), np.arange(100.0)
LIMIT_MESSAGE = r"the limit is .*docs/scaling.md, Limits"
REQUESTS = {
    "states": lambda: jl.initialize(Y, 5000),
    "regimes": lambda: jl.initialize(Y, regimes=5000),
    "components": lambda: jl.initialize(Y, regimes=2, components=10**6),
    "lags": lambda: jl.initialize(Y, regimes=2, lags=10**6),
    "categories": lambda: jl.initialize(10**6 * Y, regimes=2, emission="categorical"),
    "channels": lambda: jl.initialize(np.ones((2, 10**6)), 1),
    "factors": lambda: structural.dynamic_factor(np.c_[Y, Y], 1, order=10**6),
    "period": lambda: structural.model(Y, structural.seasonal(8760)),
    "harmonics": lambda: structural.model(Y, structural.seasonal(10**9, harmonics=10**8)),
    "arma": lambda: structural.model(Y, structural.arma(1, 10**9)),
    "regressors": lambda: structural.model(Y, structural.level(), structural.regression(10**10)),
    "horizon": lambda: jl.forecast(MODEL, Y, 10**9),
    "simulate": lambda: jl.simulate(KEY, MODEL, 10**11),
    "particles": lambda: jl.log_likelihood(MODEL, Y, method=jl.Particle(KEY, 10**9)),
    "particle paths": lambda: jl.smooth(MODEL, np.ones(10**6), method=jl.Particle(KEY, 10**7)),
    "particle fit": lambda: jl.fit(MODEL, np.ones(10**6), method=jl.Particle(KEY, 10**7)),
    "restarts": lambda: jl.fit(MODEL, Y, restarts=10**9),
    "max_steps": lambda: jl.fit_each(MODEL, [Y], max_steps=10**12),
}


@pytest.mark.parametrize("name", REQUESTS)
def test_oversized_request_raises(name):
    with pytest.raises((ValueError, MemoryError), match=LIMIT_MESSAGE):
        REQUESTS[name]()


def test_every_limit_is_documented():
    text = (pathlib.Path(__file__).parents[1] / "docs" / "scaling.md").read_text()
    table = text.partition("## Limits")[2].partition("\n## ")[0]
    values = [value for name, value in vars(limits).items() if name.startswith("MAX_")]
    assert values and all(f"| {value:,} |" in table for value in values)


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/a/b", {"a/b/memory.max": "max", "a/memory.max": "500", "c/memory.max": "1"}, 500),
        ("0::/", {"memory.max": "700\n"}, 700),
        ("0::/", {"memory.max": "max\n"}, None),
        ("5:cpu:/x\n4:memory:/docker/id\n0::/", {"memory/memory.limit_in_bytes": "300"}, 300),
        (
            "4:memory:/a",
            {"memory/a/memory.limit_in_bytes": "200", "memory/memory.limit_in_bytes": str(2**63)},
            200,
        ),
        (None, {}, None),
    ],
)
def test_cgroup_limit(membership, files, expected, tmp_path):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    if membership:
        (tmp_path / "cgroup").write_text(membership)
    assert limits.read_cgroup_limit(tmp_path / "cgroup", tmp_path) == expected


def test_cgroup_limit_bounds_results_and_chunks(monkeypatch):
    monkeypatch.setattr(limits, "read_cgroup_limit", lambda *_: 10**8)
    monkeypatch.setattr(limits, "get_host_memory", limits.get_host_memory.__wrapped__)
    assert chunking._get_working_bytes() < 10**8
    with pytest.raises(MemoryError, match=r"needs 0.2 GB; the limit is the 0.1 GB"):
        jl.smooth(MODEL, np.broadcast_to(0.0, (100, 10**5, 1)))


def rewrite_entry(path, name, transform):
    with zipfile.ZipFile(path) as archive:
        entries = {entry: archive.read(entry) for entry in archive.namelist()}
    entries[name] = transform(entries.get(name))
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for entry, content in entries.items():
            archive.writestr(entry, content)


def write_huge_header(_):
    header = {"descr": "<f8", "fortran_order": False, "shape": (10**6, 10**6)}
    np.lib.format.write_array_header_1_0(buffer := io.BytesIO(), header)
    return buffer.getvalue()


def replace_in_description(old, new):
    def transform(content):
        text = np.load(io.BytesIO(content)).item().decode()
        assert old in text
        np.save(buffer := io.BytesIO(), np.bytes_(text.replace(old, new)))
        return buffer.getvalue()

    return transform


@pytest.mark.parametrize(
    ("name", "transform", "message"),
    [
        ("array_0.npy", write_huge_header, LIMIT_MESSAGE),
        ("zeros.npy", lambda _: bytes(110 * 2**20), LIMIT_MESSAGE),
        ("model.npy", replace_in_description('"period": 4', '"period": 4000000000'), LIMIT_MESSAGE),
        ("model.npy", replace_in_description("array_1", "array_0"), "damaged"),
    ],
    ids=["header", "compression", "structure", "repeated array"],
)
def test_file_with_oversized_contents_raises(name, transform, message, tmp_path):
    jl.save(path := tmp_path / "model.npz", structural.model(Y, structural.seasonal(4)))
    rewrite_entry(path, name, transform)
    with pytest.raises(ValueError, match=message):
        jl.load(path)
