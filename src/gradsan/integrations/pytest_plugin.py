"""`pytest --gradsan`. pytest always imports this, so without the flag it only declares names."""

import sys

import pytest

from gradsan.versions import goes_on_unwatched


def pytest_addoption(parser: "pytest.Parser") -> None:
    parser.getgroup("gradsan").addoption(
        "--gradsan", action="store_true", help="fail tests on gradsan's findings"
    )


def pytest_configure(config: "pytest.Config") -> None:
    config.addinivalue_line(
        "markers", "gradsan(expect=(), ignore=()): kinds of finding that a test must or may have"
    )
    if config.getoption("--gradsan"):
        from gradsan.launch import command
        from gradsan.launch import config as settings
        from gradsan.model.errors import UsageError

        try:
            problem = command.require_torch()
            chosen = settings.load(config.rootpath)
        except UsageError as error:
            raise pytest.UsageError(f"gradsan: {error}") from None
        if problem:
            print(goes_on_unwatched(problem), file=sys.stderr)
            return
        from gradsan.integrations.pytest_watcher import Watcher

        config.pluginmanager.register(Watcher(chosen), "gradsan-watcher")
