"""Looking at tensors and nodes without the program's own hooks and tools taking notice."""

import gc
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

hidden_from_modes = torch._C.DisableTorchFunction
"""The cheap part of `unobserved`: no __torch_function__ is called inside it."""
_collector_paused_by: set[int] = set()


@contextmanager
def unobserved() -> Iterator[None]:
    """Hides what gradsan reads from tensor subclasses, modes and the profiler.

    It also pauses the garbage collector, which a long walk would otherwise set off again and again.
    """
    is_collecting = gc.isenabled()
    is_profiling = torch._C._autograd._profiler_enabled()
    if is_collecting:
        _collector_paused_by.add(threading.get_ident())
        gc.disable()
    if is_profiling:
        torch._C._autograd._enable_record_function(False)
    try:
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            yield
    finally:
        if is_profiling:
            torch._C._autograd._enable_record_function(True)
        if is_collecting:
            gc.enable()
            _collector_paused_by.discard(threading.get_ident())


def _resume_collector() -> None:
    """In a forked child, the thread that would have done so is gone."""
    if _collector_paused_by - {threading.get_ident()}:
        _collector_paused_by.clear()
        gc.enable()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_resume_collector)
