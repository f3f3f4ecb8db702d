"""Finds the kinds. Each is a name with a "module:Class", and is imported only when it is wanted."""

import pkgutil
import sys
from collections.abc import Callable, Collection
from functools import cache

from gradsan.kinds.interface import Detector
from gradsan.model.errors import UsageError
from gradsan.model.finding import KINDS

GROUP = "gradsan.kinds"
# Not entry points themselves: a watched process may run another Python, in which gradsan is not installed.
_BUILT_IN = {
    kind: f"gradsan.kinds.{kind.replace('-', '_')}:{kind.title().replace('-', '')}"
    for kind in KINDS
}


@cache
def installed() -> dict[str, str]:
    from importlib.metadata import entry_points  # slow to import, and the launcher seldom needs it

    others = sorted((point.name, point.value) for point in entry_points(group=GROUP))
    return _BUILT_IN | {kind: target for kind, target in others if kind not in _BUILT_IN}


def load(kind: str) -> type[Detector]:
    found = pkgutil.resolve_name(target := _BUILT_IN.get(kind) or installed()[kind])
    if not (
        isinstance(found, type)
        and issubclass(found, Detector)
        and getattr(found, "kind", None) == kind
    ):
        raise TypeError(
            f"{target} is not a subclass of gradsan.kinds.Detector whose kind is {kind!r}"
        )
    return found


def start(
    ignored: Collection[str], flags: Collection[str], on_fault: Callable[[str], None]
) -> list[Detector]:
    started = []
    for kind in installed():
        try:
            if kind not in ignored and (
                (detector := load(kind)).flag is None or detector.flag in flags
            ):
                started.append(detector())
        except Exception:
            on_fault(f"checking for {kind}")
    return started


def manual(kind: str) -> str:
    if kind not in installed():  # a saved report may come from another machine
        return f"{kind}: it comes from a plug-in that is not installed here.\n"
    try:
        return sys.modules[load(kind).__module__].__doc__ or f"{kind}: it has no manual page.\n"
    except Exception as error:
        return f"{kind}: it cannot be loaded ({type(error).__name__}: {error}).\n"


def checked(kinds: Collection[str]) -> frozenset[str]:
    from difflib import get_close_matches

    names = [kinds] if isinstance(kinds, str) else list(kinds)
    for name in names:
        if name not in KINDS and name not in list(installed()):
            close = get_close_matches(str(name), installed(), n=1, cutoff=0.4)
            hint = (
                f"did you mean {close[0]}?" if close else f"the kinds are {', '.join(installed())}"
            )
            raise UsageError(f"unknown kind {name!r}: {hint}")
    return frozenset(names)
