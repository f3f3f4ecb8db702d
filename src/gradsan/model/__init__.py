"""Plain data: no tensors, standard library only."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gradsan.model import comparison as comparison
    from gradsan.model import gradients as gradients
    from gradsan.model import memory as memory
    from gradsan.model import picture as picture
    from gradsan.model import ranks as ranks
else:

    def __getattr__(name: str) -> object:
        """Imports a part of a report that most runs lack, when its type is first looked up."""
        if name not in ("comparison", "gradients", "memory", "picture", "ranks"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return importlib.import_module(f"{__name__}.{name}")
