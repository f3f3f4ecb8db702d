"""The names that a plug-in needs to offer an edit. docs/plug-ins.md describes each of them."""

from gradsan.fix.edits.intents import (
    Edits,
    delete,
    insert_after,
    insert_before,
    patches,
    quote,
    replace,
    wrap,
)
from gradsan.model.intent import imported, new_call
from gradsan.source.files import node_at
from gradsan.source.syntax import statement

__all__ = [
    "Edits",
    "delete",
    "imported",
    "insert_after",
    "insert_before",
    "new_call",
    "node_at",
    "patches",
    "quote",
    "replace",
    "statement",
    "wrap",
]
