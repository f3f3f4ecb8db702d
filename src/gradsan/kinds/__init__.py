"""The kinds of finding, one folder each, and the names that a plug-in needs to add a kind.

In a kind's folder, `__init__.py` has the manual page and the Detector, `deciding` works out whether
there is a fault, and `explaining` words the finding and its fixes. `explaining` reads the user's
source and is slow to import, so it is loaded only once there is something to report.
"""

import importlib
from typing import TYPE_CHECKING

from gradsan.kinds.interface import Context, Detector, Provisional, Retraction, Verdict
from gradsan.model.finding import Finding, Fix
from gradsan.source.excerpts import event

if TYPE_CHECKING:
    from gradsan.kinds import editing
else:

    def __getattr__(name: str) -> object:
        """Imports `editing` at its first use, since only a run with a finding needs it."""
        if name != "editing":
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
