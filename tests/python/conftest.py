import gc
import logging
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import HealthCheck, settings

import headwise
from headwise.cli import main

os.environ["KERAS_BACKEND"] = "torch"
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=150,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
settings.load_profile("seeded")


# Each full collection would walk the million objects of PyTorch and transformers.
gc.set_threshold(50_000, 20, 100)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _tiny_caches_grow_in_place(monkeypatch):
    """`generate` would leave them all to transformers."""
    if generation := sys.modules.get("headwise.transformers._cache.generation"):
        monkeypatch.setattr(generation, "LEAST_GROWN_BYTES", 0)


@pytest.fixture
def calls():
    """A function that gives the kernel calls since it was last called, as (forward, backward, weights)."""
    last = headwise.call_counts()

    def since():
        now = headwise.call_counts()
        counts = tuple(now[name] - last[name] for name in ("forward", "backward", "weights"))
        last.update(now)
        return counts

    return since


@pytest.fixture
def fresh_warnings(monkeypatch):
    monkeypatch.setattr("headwise._engine.fallback._reported", set())


@pytest.fixture
def free_calls(monkeypatch):
    """`unpad` then makes a group for each length. It would not split the batch of a tiny model."""
    monkeypatch.setattr("headwise.transformers._unpad.split.call_cost", lambda _: 0)


@pytest.fixture
def in_groups(free_calls, monkeypatch):
    """`unpad` then packs no model."""
    monkeypatch.setattr("headwise.transformers._unpad.install._may_pack", lambda _: False)


@pytest.fixture(params=["packing", "groups"])
def is_packed(request):
    if request.param == "groups":
        request.getfixturevalue("in_groups")
    return request.param == "packing"


@pytest.fixture(params=["kernels", "composite"])
def path(request, monkeypatch):
    """Runs a test on the kernels, and again on the path for other devices, in blocks of a few queries."""
    monkeypatch.setenv("HEADWISE_FORCE_FALLBACK", str(int(request.param == "composite")))
    monkeypatch.setattr("headwise.torch._routes.composite.chunks.MOST_SCORES", 1 << 9)
    monkeypatch.setattr("headwise.torch._routes.host.MOST_MASK", 1 << 9)
    return request.param


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Runs the command in this process and in an empty folder, checks its status, and gives its `out` and `err`."""
    monkeypatch.chdir(tmp_path)
    log = logging.getLogger("headwise")
    for attribute in ("handlers", "propagate", "level"):
        monkeypatch.setattr(log, attribute, getattr(log, attribute))

    def run(*arguments, status=0):
        monkeypatch.setattr("sys.argv", ["headwise", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as ending:
            main()
        printed = capsys.readouterr()
        assert ending.value.code == status, printed.err
        return printed

    return run


@pytest.fixture
def in_process(monkeypatch):
    """Runs a comparison's jobs here and once each, since a process for each takes seconds."""
    from headwise._diagnostics.compare import comparison, runner

    def submit(self, function, *arguments):
        runner._job = getattr(self, "job", None)
        with ThreadPoolExecutor(1) as pool:
            future = pool.submit(function, *arguments)
        self.job, runner._job = runner._job, None
        return future

    monkeypatch.setattr(runner.Runner, "submit", submit)
    monkeypatch.setattr(runner, "_BURST_SECONDS", 1e-9)
    monkeypatch.setattr(comparison, "_REST_SECONDS", 0)


@pytest.fixture
def known_memory(monkeypatch):
    """Without psutil, transformers 5.19 believes that a CPU has no memory for pages."""
    name = "transformers.generation.continuous_batching.cache.get_device_and_memory_breakdown"
    monkeypatch.setattr(name, lambda: ("cpu", 1 << 32, 0, 0), raising=False)
