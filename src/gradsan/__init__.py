"""A sanitizer and engine for the life cycle of PyTorch's autograd graph.

Under `gradsan run` this is imported before pytest. pytest warns of that, unless this docstring says
PYTEST_DONT_REWRITE.
"""

import importlib
import sys

from gradsan.versions import goes_on_unwatched, too_old

__version__ = "0.1.0"

TYPE_CHECKING = False  # importing typing would slow every Python process that the program starts
if TYPE_CHECKING:
    from typing import Any

    from gradsan.compare.functions import assert_same_gradients as assert_same_gradients
    from gradsan.engine.drawing import draw as draw
    from gradsan.engine.grads import grads as grads
    from gradsan.engine.keeping import backward as backward
    from gradsan.engine.keeping import grad as grad
    from gradsan.engine.memory import memory as memory
    from gradsan.engine.planning import plan as plan
    from gradsan.engine.questions import explain as explain
    from gradsan.engine.questions import path as path
    from gradsan.engine.questions import shared as shared
    from gradsan.engine.stepping import steps as steps
    from gradsan.integrations.torchviz import make_dot as make_dot
    from gradsan.session.api import diagnose as diagnose
    from gradsan.session.api import watch as watch

# These are imported on first use. They need torch, and the command line must start without it.
_HOMES = {
    "watch": "session.api",
    "diagnose": "session.api",
    "plan": "engine.planning",
    "steps": "engine.stepping",
    "backward": "engine.keeping",
    "grad": "engine.keeping",
    "explain": "engine.questions",
    "path": "engine.questions",
    "shared": "engine.questions",
    "draw": "engine.drawing",
    "assert_same_gradients": "compare.functions",
    "memory": "engine.memory",
    "grads": "engine.grads",
    "make_dot": "integrations.torchviz",
}
__all__ = list(_HOMES)


def _torch_problem() -> str | None:
    return too_old(str(importlib.import_module("torch").__version__))


def __getattr__(name: str) -> "Any":
    if name not in _HOMES:
        raise AttributeError(f"module 'gradsan' has no attribute {name!r}")
    if problem := _torch_problem():
        if name != "watch":
            raise ImportError(problem)
        return lambda *arguments, **options: importlib.import_module(
            "gradsan.integrations.unwatched"
        ).Unwatched(problem)
    return getattr(importlib.import_module(f"gradsan.{_HOMES[name]}"), name)


def load_ipython_extension(shell: "Any") -> None:
    if problem := _torch_problem():
        print(goes_on_unwatched(problem), file=sys.stderr)
    else:
        importlib.import_module("gradsan.integrations.ipython").load(shell)


def unload_ipython_extension(shell: "Any") -> None:
    if not _torch_problem():
        importlib.import_module("gradsan.integrations.ipython").unload(shell)


def __dir__() -> list[str]:
    return sorted(__all__)
