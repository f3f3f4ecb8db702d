import contextlib
import gc
import os

import pytest
import torch

import support
from gradsan._torch import origins

pytest.register_assert_rewrite("agreement", "known")
os.environ["GRADSAN_DEBUG"] = "1"
torch.set_num_threads(1)
with contextlib.suppress(ImportError):  # `make test-gpu` does without it
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=150)
    settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    """Hides what earlier tests left, so that neither the collector nor gradsan's searches of the heap go through it."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def watched(tmp_path):
    """Writes a program and runs it under watch()."""

    def run(source, **options):
        return support.watched(support.write(tmp_path, source), **options)

    return run


@pytest.fixture(params=["anomaly", *["hook"] * hasattr(torch.autograd.graph, "node_creation_hook")])
def each_way(request, monkeypatch):
    """Of being told that a node was made."""
    monkeypatch.setenv("GRADSAN_ORIGINS", request.param)
    assert type(origins.choose()) is {"anomaly": origins.AnomalyMode, "hook": origins.CreationHook}[request.param]


@pytest.fixture
def line(tmp_path):
    return lambda marker: support.line_of(tmp_path / "main.py", marker)


@pytest.fixture
def one_rank(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()
