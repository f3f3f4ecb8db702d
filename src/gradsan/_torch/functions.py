"""Being told of each call of a torch function, with no change in how the program behaves.

A TorchFunctionMode alone would switch off attention's fast path, move warnings to its own line, add
frames to tracebacks and make torch.compile compile again. Each part below undoes one of those.
"""

import functools
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from types import (
    BuiltinFunctionType,
    CodeType,
    FrameType,
    FunctionType,
    MethodDescriptorType,
    ModuleType,
)
from typing import Any, Protocol

import torch
import torch.utils._device
from torch._C import _get_function_stack_at, _len_torch_function_stack
from torch._C import _pop_torch_function_stack as _pop
from torch._C import _push_on_torch_function_stack as _push
from torch.overrides import TorchFunctionMode

from gradsan._torch import compiler
from gradsan._torch.patches import drop_own_frame, replace
from gradsan.model.tables import bound_by_line

RELAY = "<gradsan>"
"""A frame of this name has the caller's file and line, so that warnings are placed there."""
TEST_CASE_MODULE = "torch.testing._internal.common_utils"
_RELAY_CODE = (lambda function, arguments, options: function(*arguments, **options)).__code__
_QUESTIONS = ("has_torch_function", "has_torch_function_unary", "has_torch_function_variadic")
_ASKERS = (
    "torch.overrides",
    "torch._tensor",
    "torch.functional",
    "torch.nn.functional",
    "torch.autograd",
)
_ONLY_READS = frozenset(
    {"size", "dim", "numel", "stride", "is_floating_point", "is_complex", "is_contiguous"}
)
_ATTRIBUTES_THAT_ARE_TENSORS = ("data", "grad", "T", "mT")
_BUILT_IN = (BuiltinFunctionType, MethodDescriptorType)
_DEVICE_HANDLER = torch.utils._device.DeviceContext.__torch_function__.__code__
"""Under `with torch.device(...)`, it gets each call first and passes it on."""
_NO_OPTIONS: dict[str, Any] = {}
OpHook = Callable[[str, tuple[Any, ...], dict[str, Any], FrameType], object]


class Observer(Protocol):
    """Neither may raise."""

    def before(self, name: str, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        """`after` is called only if this gives something."""

    def after(self, name: str, token: Any, result: Any, frame: FrameType) -> None: ...


def _blind_to_us(question: Callable[..., bool]) -> Callable[..., bool]:
    """PyTorch takes slow paths if has_torch_function() says that any mode is on."""

    def ask(*values: Any) -> bool:
        if not question(*values):
            return False
        if _len_torch_function_stack() != 1 or type(_get_function_stack_at(0)) is not FunctionWatch:
            return True
        mode = _pop()
        try:
            return question(*values)
        finally:
            _push(mode)

    compiler.hide(ask)
    # TorchScript knows the original by its identity.
    torch.jit._builtins._register_builtin(ask, "aten::has_torch_function")
    return ask


def _drop_own_frames(error: BaseException) -> None:
    """A traceback in a variable of the handler would be a cycle, and keep the operands alive."""
    drop_own_frame(error)
    if error.__traceback__ and error.__traceback__.tb_frame.f_code.co_name == RELAY:
        drop_own_frame(error)


_stand_ins: dict[str, Callable[..., bool]] = {}


class FunctionWatch(TorchFunctionMode):
    """Watches the thread that made it, from `start` to `stop`."""

    def __init__(self, observer: Observer, *, skips_before: bool = False) -> None:
        """With `skips_before`, a call that cannot write goes only to `after`."""
        self.observer = observer
        self.skips_before = skips_before
        self.thread = threading.get_ident()
        self.is_on = False
        self.op_hook: OpHook | None = None
        """It is also told of each call, beforehand. It may not raise."""
        self.is_for_hook_only = False
        """Whether the observer is told nothing."""
        self.met_compiled_code = False
        self.undo = ExitStack()
        self._relays: dict[int, tuple[CodeType, CodeType]] = {}

    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        options = options or _NO_OPTIONS
        name = getattr(function, "__name__", "")
        try:
            if name == "__get__" or name == "__set__":
                attribute = getattr(function.__self__, "__name__", "")
                if name == "__set__":
                    name = f"{attribute}="
                elif attribute in _ATTRIBUTES_THAT_ARE_TENSORS:
                    name = attribute
                else:
                    return function(*arguments)
            elif name in _ONLY_READS:
                return function(*arguments, **options)
            frame = sys._getframe(1)
            caller: Any = frame.f_back if frame.f_code is _DEVICE_HANDLER else frame
            if self.op_hook:
                self.op_hook(name, arguments, options, caller)
            # A built-in op writes only if its name ends in an underscore, or it is given out=.
            cannot_write = type(function) in _BUILT_IN and not options and name[-1:] != "_"
            if not self.is_on or self.is_for_hook_only:
                token = None
            elif cannot_write and self.skips_before:
                token = arguments
            else:
                token = self.observer.before(name, arguments, options)
            if sys.gettrace():  # a debugger would stop at the relay's line again
                result = function(*arguments, **options)
            else:
                result = self._relay(frame)(function, arguments, options)
        except BaseException as error:
            _drop_own_frames(error)
            raise
        if token is not None:
            self.observer.after(name, token, result, caller)
        return result

    def _relay(self, frame: FrameType) -> Callable[..., Any]:
        code = frame.f_code
        place = (id(code) << 16) + frame.f_lasti
        known = self._relays.get(place)
        if known is None:
            bound_by_line(self._relays)
            relay = _RELAY_CODE.replace(
                co_filename=code.co_filename, co_firstlineno=frame.f_lineno or 1, co_name=RELAY
            )
            known = self._relays[place] = relay, code  # the code keeps its id taken
        return FunctionType(known[0], frame.f_globals)

    def start(self) -> bool:
        """Whether it was off, and now is on."""
        if self.is_on or not self._may_push():
            return False
        self.is_on = True
        for name in _QUESTIONS:
            original = getattr(torch._C, f"_{name}")
            if name not in _stand_ins:
                _stand_ins[name] = _blind_to_us(original)
            for module in map(sys.modules.__getitem__, _ASKERS):
                if vars(module).get(name) is original:
                    replace(self.undo, module, name, _stand_ins[name])
        compiler.before_compiled_calls(self._compiled_call_begins, self.undo)
        self.resume()
        return True

    def _compiled_call_begins(self) -> None:
        self.met_compiled_code = True
        self.stop()

    def stop(self) -> None:
        self.is_on = False
        caller = None
        if not self.suspend() and threading.get_ident() == self.thread:
            caller = self._handled_frame()
        if caller is None or sys.gettrace():
            self.undo.close()
            return

        # PyTorch puts a mode back after its handler, so it can go only at the caller's next line.
        def stop_later(frame: FrameType, event: str, argument: object) -> None:
            sys.settrace(None)
            frame.f_trace = carried
            self.suspend()
            self.undo.close()

        carried = caller.f_trace
        caller.f_trace = stop_later
        sys.settrace(lambda *event: None)

    def _handled_frame(self) -> FrameType | None:
        """The frame whose call of a torch function is being handled now."""
        frame: FrameType | None = sys._getframe()
        while frame is not None and frame.f_code is not FunctionWatch.__torch_function__.__code__:
            frame = frame.f_back
        return frame.f_back if frame else None

    def suspend(self) -> bool:
        """Takes the mode off PyTorch's stack. False if it was not there."""
        modes = [_pop() for _ in range(_len_torch_function_stack())]
        for mode in reversed(modes):
            if mode is not self:
                _push(mode)
        return any(mode is self for mode in modes)

    def resume(self) -> None:
        if self.is_on and self._may_push():
            self.suspend()
            # Other modes leave by popping the top, and the default device's must be at the bottom.
            above = [_pop() for _ in range(_len_torch_function_stack() - _has_default_device())]
            for mode in (self, *reversed(above)):
                _push(mode)

    def _may_push(self) -> bool:
        """Not from inside the default device's handler, during which that mode is off the stack."""
        if _has_default_device():
            bottom = _get_function_stack_at(0) if _len_torch_function_stack() else None
            if not isinstance(bottom, torch.utils._device.DeviceContext):
                return False
        return threading.get_ident() == self.thread and not compiler.is_in_compiled_call()


def hide_from_test_case(module: ModuleType) -> None:
    """PyTorch's own TestCase fails a test if the number of modes has changed during it."""

    def without_watch(original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def counted(*arguments: Any) -> Any:
            modes = [_get_function_stack_at(i) for i in range(_len_torch_function_stack())]
            watches = [mode for mode in modes if type(mode) is FunctionWatch and mode.suspend()]
            try:
                return original(*arguments)
            finally:
                for watch in watches:
                    watch.resume()

        return counted

    for name in ("setUp", "tearDown"):
        method = getattr(module.TestCase, name)
        if not hasattr(method, "__wrapped__"):
            setattr(module.TestCase, name, without_watch(method))


def _has_default_device() -> bool:
    return torch.utils._device.CURRENT_DEVICE is not None


def is_transformed() -> bool:
    """Whether torch.func or torch.jit.trace is at work. Tensors must then not be looked at."""
    return torch._C._are_functorch_transforms_active() or torch._C._is_tracing()
