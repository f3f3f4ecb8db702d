"""The two ways of being told that a node was made.

Anomaly mode asks Python for a traceback at each new node, so gradsan replaces the function that it
asks. From torch 2.14 on there is also a hook for it. Both store what `note` returns in the node's
metadata.
"""

import functools
import itertools
import os
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import torch
import torch.fx.traceback as fx_traceback

from gradsan._torch import compiler, functions
from gradsan._torch.hiding import unobserved
from gradsan._torch.nodes import LiveNode, edges
from gradsan._torch.patches import replace

Note = Callable[..., list[str]]
_HOOK_KEY = "gradsan"
_ANOMALY_KEY = "traceback_"
_MOST_UNSEEN = 3000
"""A pause ends after so many nodes, so that they are counted before their graph is too deep."""


def record_of(metadata: dict[str, Any]) -> object:
    found = metadata.get(_HOOK_KEY)
    return metadata.get(_ANOMALY_KEY) if found is None else found


class Origins:
    """Records nothing: what is left if PyTorch offers neither way."""

    resuming: Iterator[object] = itertools.repeat(None)
    """Each item that is taken ends a pause, without running any Python code."""

    def __init__(self) -> None:
        self.leave = ExitStack()
        """For what is idle once undone, but can go only on its own thread and outside any op."""

    def install(self, note: Note, may_be_deep: list[bool], undo: ExitStack) -> None:
        pass

    def backward_begins(self, *, threaded: bool) -> None:
        pass

    def backward_ends(self, *, threaded: bool) -> None:
        pass

    def pause(self) -> bool:
        """Stops noting nodes for a while, if it can."""
        return False


class CreationHook(Origins):
    def __init__(self) -> None:
        super().__init__()
        self.unseen = 0
        self.resuming = itertools.starmap(setattr, itertools.repeat((self, "unseen", 0)))

    def pause(self) -> bool:
        self.unseen = _MOST_UNSEEN
        return True

    def install(self, note: Note, may_be_deep: list[bool], undo: ExitStack) -> None:
        active = True

        def on_node(node: LiveNode) -> None:
            if active:
                if self.unseen:
                    self.unseen -= 1
                else:
                    # Looking at a frame costs, so this one is skipped.
                    node.metadata[_HOOK_KEY] = note(2)
                if may_be_deep[0]:
                    edges(node)

        def stop() -> None:
            nonlocal active
            active = False

        compiler.hide(on_node)
        hook = torch.autograd.graph.node_creation_hook  # type: ignore[attr-defined,unused-ignore]
        bootstrap = threading.Thread._bootstrap_inner  # type: ignore[attr-defined]

        def bootstrap_with_hook(thread: threading.Thread) -> None:  # the hook is per thread
            with hook(on_node):
                bootstrap(thread)

        self.leave.enter_context(hook(on_node))
        undo.callback(stop)
        replace(undo, threading.Thread, "_bootstrap_inner", bootstrap_with_hook)


class AnomalyMode(Origins):
    """Anomaly mode with a cheap stack formatter. The user sees and sets a mode of their own."""

    def __init__(self) -> None:
        super().__init__()
        self.users_mode = (torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled())
        self.passes: list[bool] = []
        """For each backward pass under way, whether it has the mode off."""
        self.installed = False
        self._between_passes = [True, False]
        self.resuming = itertools.starmap(
            torch._C.set_anomaly_enabled, itertools.repeat(self._between_passes)
        )

    def install(self, note: Note, may_be_deep: list[bool], undo: ExitStack) -> None:
        original = fx_traceback.format_stack

        def with_users_traceback() -> list[str]:
            if fx_traceback.should_preserve_node_meta:
                return original()
            own = (functions.__file__, f", in {functions.RELAY}\n")
            lines = [
                line
                for line in traceback.format_stack()[:-1]
                if not any(part in line for part in own)
            ]
            carrying = getattr(note(), "carrying", list)
            return carrying(lines)

        def set_users_mode(enabled: bool, check_nan: bool = True) -> None:
            torch._C.set_anomaly_enabled(
                enabled, check_nan
            )  # for PyTorch's own checks of the arguments
            self.users_mode = (enabled, check_nan)
            if self.installed:
                fx_traceback.format_stack = with_users_traceback if enabled else note
                self._apply()

        def uninstall() -> None:
            self.installed = False
            fx_traceback.format_stack = original
            torch._C.set_anomaly_enabled(*self.users_mode)

        compiler.hide(with_users_traceback)
        compiler.hide(set_users_mode)
        self.installed = True
        undo.callback(uninstall)
        stand_ins: dict[str, Callable[..., Any]] = {
            "set_anomaly_enabled": set_users_mode,
            "is_anomaly_enabled": lambda: self.users_mode[0],
            "is_anomaly_check_nan_enabled": lambda: self.users_mode[1],
        }
        for owner in (torch, torch.autograd):
            for name, stand_in in stand_ins.items():
                stand_in.__module__, stand_in.__name__, stand_in.__qualname__ = (
                    "torch",
                    name,
                    name,
                )  # for pickle
                if hasattr(owner, name):
                    replace(undo, owner, name, stand_in)
        set_users_mode(*self.users_mode)

    def backward_begins(self, *, threaded: bool) -> None:
        # Left on, the mode adds a warning to errors and ties new nodes to their parents. But it is
        # one switch for all threads, so it stays on if another thread may be in its forward pass.
        if (
            threaded
            and not self.users_mode[0]
            and not any(map(_is_our_filter, warnings.filters[:2]))
        ):
            warnings.filterwarnings("ignore", _EMPTY_TRACEBACK)
        self.passes.append(not threaded)
        if self.installed and not self.users_mode[0]:
            torch._C.set_anomaly_enabled(not any(self.passes), False)

    def backward_ends(self, *, threaded: bool) -> None:
        self.passes.remove(not threaded)
        if self.installed and not self.users_mode[0]:
            torch._C.set_anomaly_enabled(not any(self.passes), False)

    def pause(self) -> bool:
        if self.users_mode[0]:
            return False
        torch._C.set_anomaly_enabled(False, False)
        return True

    def _apply(self) -> None:
        self._between_passes[:] = self.users_mode if self.users_mode[0] else (True, False)
        if self.users_mode[0] or not self.installed:
            torch._C.set_anomaly_enabled(*self.users_mode)
        else:
            torch._C.set_anomaly_enabled(not any(self.passes), False)


_EMPTY_TRACEBACK = (
    r"Error detected in \S+ "
    r"(No forward pass|Traceback of forward call that caused the error:\s*(\(|$))"
)


def _is_our_filter(entry: tuple[Any, ...]) -> bool:
    return getattr(entry[1], "pattern", None) == _EMPTY_TRACEBACK


def choose() -> Origins:
    """Anomaly mode is cheaper, since it can be paused. The hook stands in if that stops working.

    GRADSAN_ORIGINS=hook lets the tests reach it on a torch that has both.
    """
    has_formatter = hasattr(fx_traceback, "format_stack") and hasattr(
        torch._C, "set_anomaly_enabled"
    )
    if not hasattr(torch.autograd.graph, "node_creation_hook"):
        return AnomalyMode() if has_formatter else Origins()
    if (
        os.environ.get("GRADSAN_ORIGINS") != "hook"
        and has_formatter
        and _anomaly_mode_calls_formatter()
    ):
        return AnomalyMode()
    return CreationHook()


@functools.cache
def _anomaly_mode_calls_formatter() -> bool:
    """That is no promise of PyTorch's, so it is tried on one node."""
    stack: list[str] = []
    with ExitStack() as undo, unobserved(), torch.inference_mode(False), torch.enable_grad():
        replace(undo, fx_traceback, "format_stack", lambda: stack)
        undo.callback(
            torch._C.set_anomaly_enabled,
            torch.is_anomaly_enabled(),
            torch.is_anomaly_check_nan_enabled(),
        )
        torch._C.set_anomaly_enabled(True, False)
        node: LiveNode = torch.zeros((), device="cpu", requires_grad=True).neg().grad_fn
        return node.metadata.get(_ANOMALY_KEY) is stack
