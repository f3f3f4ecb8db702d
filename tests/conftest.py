import contextlib
import os
import shutil
import sys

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
def pytest_runtest_setup(item):
    """Hides the other tests and what they left. gradsan would search all of it, as the user's heap and source."""
    for name in [name for name in sys.modules if name.startswith("test_")]:
        del sys.modules[name]
    sys.modules[item.module.__name__] = item.module
    support.freeze_heap()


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


@pytest.fixture
def one_rank_if_needed(kind, request):
    """Tests must not keep `request` themselves: each search of the heap would go through all of pytest."""
    if kind == "unreduced-parameter":
        request.getfixturevalue("one_rank")


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    programs = [shutil.which(name) for name in ("chromium", "chromium-browser", "google-chrome")]
    chromium = next(filter(None, programs), None) or pytest.skip("needs Chromium on PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium, args=["--disable-background-networking"])


@pytest.fixture
def opened(browser):
    """Opens a page with storage of its own. It must log nothing and fetch nothing."""

    @contextlib.contextmanager
    def open_page(path, **options):
        problems = []
        with contextlib.closing(browser.new_page(**options)) as page:
            page.set_default_timeout(15_000)
            page.on("console", lambda message: problems.append(message.text))
            page.on("pageerror", problems.append)
            page.on("request", lambda request: request.url == path.as_uri() or problems.append(request.url))
            page.goto(path.as_uri())
            yield page
        assert problems == []

    return open_page
