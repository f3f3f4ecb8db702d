"""The kinds of finding, one module or folder each, and the names that a kind in another package needs."""

import importlib
from typing import TYPE_CHECKING

from gradsan.kinds.interface import Context, Detector, Provisional, Retraction, Verdict
from gradsan.model.finding import Finding, Fix
from gradsan.source.excerpts import event

if TYPE_CHECKING:
    from gradsan.kinds import editing
else:

    def __getattr__(name: str) -> object:
        if name != "editing":  # which brings in what only a run with a finding needs
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return importlib.import_module("gradsan.kinds.editing")


__all__ = [
    "Context",
    "Detector",
    "Finding",
    "Fix",
    "Provisional",
    "Retraction",
    "Verdict",
    "editing",
    "event",
]
