"""An edit as a kind proposes it, before it is turned into syntax."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from gradsan.model.finding import Patch

Span = tuple[int, int, int, int]
"""First line and column, then last line and column, as `ast` counts them."""
ON_STATEMENTS = ("before", "after", "rewrite", "remove", "unwrap")
_TOKEN = re.compile("\0([^\0]*)\0")


@dataclass(frozen=True, slots=True)
class Intent:
    action: str
    """For a statement, one of ON_STATEMENTS. For an expression "replace", "set-keyword",
    "drop-keyword" or, if it is a decorator, "undecorate"."""
    file: str
    span: Span
    code: str = ""
    """Python, indented by four spaces, in which tokens stand for parts of the user's code."""
    reruns: bool = False
    """It is meant to make some of the user's code run more often."""


@dataclass(slots=True)
class Proposal(Patch):
    """A patch whose edits and preview are yet to be made."""

    intents: list[Intent] = field(default_factory=list)


class Quote(NamedTuple):
    """The user's own expression or statement, with its comments and layout."""

    span: Span
    is_statement: bool
    changes: tuple[tuple[Span, str, str], ...] = ()
    """Actions on expressions in this copy, each with its code."""

    @property
    def token(self) -> str:
        return f"\0{json.dumps(self)}\0"


def imported(name: str) -> str:
    """Stands for a module or a name in one, as the file imports it. A missing import is added."""
    return f"\0{json.dumps(name)}\0"


def new_call(name: str) -> str:
    """Stands for a method or function that the edit means to call, though it may have an effect."""
    return f"\0{json.dumps({'call': name})}\0"


TORCH = imported("torch")
NN = imported("torch.nn")


def fill(code: str, spell: Callable[[Quote | str], str], call_prefix: str = "") -> str:
    """`spell` gets each quote, and each name to import. `call_prefix` marks the new calls."""

    def spelled(token: re.Match[str]) -> str:
        given = json.loads(token[1])
        if isinstance(given, str):
            return spell(given)
        if isinstance(given, dict):
            return f"{call_prefix}{given['call']}"
        span, is_statement, changes = given
        changes = tuple((tuple(at), action, new) for at, action, new in changes)
        return spell(Quote(tuple(span), is_statement, changes))

    return _TOKEN.sub(spelled, code)
