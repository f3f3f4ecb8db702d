"""Finds the kinds. Each is a name with a "module:Class", and is imported only when it is wanted."""

import pkgutil
import sys
from collections.abc import Callable, Collection
from functools import cache

from gradsan.kinds.interface import Detector
from gradsan.model.errors import UsageError
from gradsan.model.finding import KINDS

GROUP = "gradsan.kinds"


def _built_in_target(kind: str) -> str:
    """`gradsan.kinds.graph_leak:GraphLeak` for `graph-leak`."""
    module = kind.replace("-", "_")
    class_name = kind.title().replace("-", "")
    return f"gradsan.kinds.{module}:{class_name}"


# Built-in kinds are not entry points, because a watched process may run another Python, in which
# gradsan is not installed.
_BUILT_IN = {kind: _built_in_target(kind) for kind in KINDS}


@cache
def installed() -> dict[str, str]:
    from importlib.metadata import entry_points  # slow to import, and the launcher seldom needs it

    plug_ins = dict(sorted((point.name, point.value) for point in entry_points(group=GROUP)))
    targets = dict(_BUILT_IN)
    for kind, target in plug_ins.items():
        targets.setdefault(kind, target)  # a plug-in cannot replace a built-in kind
    return targets


def load(kind: str) -> type[Detector]:
    target = _BUILT_IN[kind] if kind in _BUILT_IN else installed()[kind]
    loaded = pkgutil.resolve_name(target)
    is_detector = isinstance(loaded, type) and issubclass(loaded, Detector)
    if not is_detector or getattr(loaded, "kind", None) != kind:
        raise TypeError(
            f"{target} is not a subclass of gradsan.kinds.Detector whose kind is {kind!r}"
        )
    detector: type[Detector] = loaded
    return detector


def start(
    ignored: Collection[str], flags: Collection[str], on_fault: Callable[[str], None]
) -> list[Detector]:
    started = []
    for kind in installed():
        if kind in ignored:
            continue
        try:
            detector = load(kind)
            if detector.flag is None or detector.flag in flags:
                started.append(detector())
        except Exception:
            on_fault(f"checking for {kind}")
    return started


def manual(kind: str) -> str:
    if kind not in installed():  # a saved report may come from another machine
        return f"{kind}: it comes from a plug-in that is not installed here.\n"
    try:
        module = sys.modules[load(kind).__module__]
    except Exception as error:
        return f"{kind}: it cannot be loaded ({type(error).__name__}: {error}).\n"
    return module.__doc__ or f"{kind}: it has no manual page.\n"


def checked(kinds: Collection[str]) -> frozenset[str]:
    """The names that a user gave, as a set. Raises UsageError if one of them is not a kind."""
    names = [kinds] if isinstance(kinds, str) else list(kinds)
    for name in names:
        if name not in KINDS and name not in list(installed()):
            raise UsageError(f"unknown kind {name!r}: {_hint(str(name))}")
    return frozenset(names)


def _hint(misspelled: str) -> str:
    from difflib import get_close_matches

    close = get_close_matches(misspelled, installed(), n=1, cutoff=0.4)
    if close:
        return f"did you mean {close[0]}?"
    return f"the kinds are {', '.join(installed())}"
