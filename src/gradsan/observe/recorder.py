"""Records backward calls and optimizer steps.

A step's kernels push gradsan out of the processor's caches, which makes each function that it calls about ten
times as dear. So the calls of a loop that is known to repeat are only logged, and the log is worked off in one go.
"""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import CodeType, FrameType
from typing import Any, Protocol

import torch
from torch.optim import Optimizer

from gradsan._torch import calls, compiler, module_calls, nodes, optimizers, origins, replicas
from gradsan._torch.nodes import LiveNode, is_finite_loss, next_sequence
from gradsan.model.events import Call, LongForward, Replica, Update
from gradsan.model.history import History
from gradsan.model.site import Stack
from gradsan.observe import stacks
from gradsan.observe.graph import workers
from gradsan.observe.graph.backward import Backward
from gradsan.observe.graph.nodes import NodeRecorder
from gradsan.observe.graph.records import Span
from gradsan.observe.losses import LossWatch
from gradsan.observe.sampler import BATCH, Sampler
from gradsan.observe.steps import StepCounter
from gradsan.observe.trace.tracer import Tracer
from gradsan.observe.weights.ledger import GradientWatch
from gradsan.observe.weights.optimizers import Optimizers

_MOST_LINES, _MOST_REPLICAS = 64, 16

_lock = threading.RLock()
"""Held while the history is read or changed, since several threads may train."""
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_lock._at_fork_reinit)  # type: ignore[attr-defined]  # noqa: SLF001


class Listener(Protocol):
    def backward_begins(self, backward: Backward) -> None: ...
    def backward_ends(self, backward: Backward, error: BaseException | None) -> None: ...
    def event(self, event: object, frame: FrameType | None = None) -> None: ...
    def fault(self, what: str) -> None:
        """Called while an exception of gradsan's own is being handled, which has stopped `what`."""


class Recorder:
    def __init__(self, history: History, sampler: Sampler, listener: Listener) -> None:
        self.history, self.sampler, self.listener = history, sampler, listener
        self.nodes = NodeRecorder(history, sampler, self._tick, self.give_up)
        self.gradients = GradientWatch(history, sampler)
        self.tracer = Tracer(
            history, sampler, self.gradients, listener.event, lambda: listener.fault("tracing")
        )
        self.optimizers, self.steps = Optimizers(history), StepCounter()
        self.active = False
        self.wants_step_begins = True
        self._losses = LossWatch(sampler)
        self.cell: int | None = None
        self.releasing: set[LiveNode] = set()
        """The nodes that the coming call frees, though it retains its graph."""
        self.on_replica: list[Callable[[], None]] = []
        self.undo = ExitStack()
        self.lock = _lock
        self._origins = origins.Origins()
        self._running: list[Backward] = []
        self._lines: dict[tuple[int, ...], Call] = {}
        """For each way to a backward call, one that came by it."""
        self._log: list[tuple[Any, ...]] = []

    def start(self, *, parameters: bool, wrappers: bool) -> list[str]:
        """Gives what it cannot do with this PyTorch."""
        self.active, self._origins, undo = True, origins.choose(), self.undo
        callbacks = (Recorder.backward_begins, Recorder.backward_ends, self.nodes.note)
        parts: dict[str, Callable[[], object]] = {
            "stay hidden from torch.compile": lambda: compiler.hide(*callbacks, required=True),
            "tell where nodes are made": lambda: self._origins.install(
                self.nodes.note, self.nodes.may_be_deep, undo
            ),
            "record less in loops": lambda: self.nodes.repeats.use(self._origins, undo),
            "see backward calls, so it will find nothing": lambda: calls.observe_backward(
                self, undo
            ),
            "see optimizers": lambda: optimizers.observe(self, undo),
            "see a GradScaler": lambda: self.gradients.install(undo),
            "see new parameters": lambda: (
                calls.observe_parameters(self._parameter_made, undo) if parameters else None
            ),
            "see DDP": lambda: replicas.observe(self._wrapped, undo) if wrappers else None,
            "trace": self.tracer.install,
        }
        undo.callback(self.tracer.stop)
        lacking = ["tell where nodes are made"] * (type(self._origins) is origins.Origins)
        for ability, install in parts.items():
            try:
                install()
            except Exception as error:
                lacking.append(f"{ability} ({error})")
                self.tracer.is_wanted &= ability != "trace"
        return lacking

    def stop(self) -> None:
        self.active = False
        self.undo.close()
        self._origins.leave.close()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """For passes that gradsan runs itself."""
        was_active, self.active = self.active, False
        try:
            with self.tracer.paused():
                yield
        finally:
            self.active = was_active

    def give_up(self) -> None:
        """Called while an exception of gradsan's own is being handled, on any thread and perhaps inside an op."""
        if self.active:
            self.active = self.tracer.is_wanted = False
            self.listener.fault("watching")
            self.nodes.stop()
            self.undo.close()

    def backward_begins(self, arguments: tuple[Any, ...], options: dict[str, Any]) -> object:
        if not self.active:
            return None
        sampler, frame = self.sampler, sys._getframe(2)  # noqa: SLF001
        try:
            key = stacks.key_of(frame)
            alike = self._lines.get(key) if sampler.batch else None
            if alike and arguments[0] and not arguments[2] and is_finite_loss(arguments[0][0]):
                self.wants_step_begins = False
                sampler.batch -= 1
                self._log.append((alike, self.nodes.span, next_sequence()))
                self.history.begun += 1
                self.nodes.end_span(None, self.history.begun)
                self._origins.backward_begins(threaded=False)
                return arguments, options
            with self.lock:
                self.catch_up()
                self.wants_step_begins = True
                if compiler.is_tracing():
                    return None
                self.nodes.repeats.open.update(key)
                backward = self._begin(calls.request(*arguments, **options), frame)
            if sampler.batch and len(self._lines) < _MOST_LINES:
                self._lines[key] = backward.call
            return backward
        except Exception:
            self.give_up()
            return None

    def describe(self, request: calls.Request, frame: FrameType) -> Backward:
        """The call that would come next."""
        (stack, library), history = stacks.caller(frame), self.history
        nested = bool(self._running) and nodes.running_node() is not None
        if nested:
            outer = self._running[-1]
            frame, stack, step = outer.frame, outer.call.stack, outer.call.step
        else:
            self.sampler.threads.add(threading.get_ident())
            step = self._step_of(stack, request.accumulates)
        call = Call(
            history.begun,
            step,
            stack,
            request.accumulates,
            request.retains,
            request.creates,
            library,
            nested,
        )
        call.thread, call.cell = threading.get_ident(), self.cell
        call.top_sequence = (
            workers.top_sequence if self.sampler.has_workers else nodes.top_sequence
        )(request.outputs)
        return Backward(call, request, frame)

    def _step_of(self, stack: Stack, accumulates: bool) -> int:
        step = self.steps.step_of(stack, accumulates, list(self.optimizers.numbers.values()))
        if step > self.history.step:
            self.history.step = step
        return step

    def _begin(self, request: calls.Request, frame: FrameType) -> Backward:
        backward, history, sampler = self.describe(request, frame), self.history, self.sampler
        call = backward.call
        history.begun += 1
        self.tracer.backward_begins(call)
        self.gradients.call_begins(call)
        if not call.nested:
            self._losses.check(backward)
        is_doubtful = (
            not call.nested and bool(history.calls) and sampler.doubts(call, history.calls[-1])
        )
        if (
            (bool(self._running[-1].numbers) if call.nested else sampler.walks(call))
            or self.releasing
            or is_doubtful
        ):
            with nodes.unobserved():
                backward.walk(history)
                sampler.budget.spend(len(backward.numbers))
                self.nodes.repeats.name_nodes(backward.numbers)
                if call.traced:
                    self.tracer.note_rewrapped(call, backward.leaves)
                if is_doubtful and backward.numbers:
                    backward.note_freed(history)
        self.listener.backward_begins(backward)
        self.nodes.end_span(call.step, history.begun)
        history.calls.append(call)
        self._running.append(backward)
        if request.creates:
            sampler.has_workers |= workers.follow_worker(backward)
        sampler.plan_ahead(call, len(self.nodes.live_spans))
        if self._losses.awaits_recovery:
            sampler.batch = 0
        # In a graph that is kept, the ties that anomaly mode makes between nodes would be a leak.
        backward.threaded = not call.retains and sampler.has_other_thread
        self._origins.backward_begins(threaded=backward.threaded)
        call.sequences = range(next_sequence(), sys.maxsize)
        return backward

    def backward_ends(self, token: Any, result: Any, error: BaseException | None) -> None:
        if token is None:
            return
        try:
            if type(token) is tuple:
                self._origins.backward_ends(threaded=False)
                if error is not None and self.active:
                    self.catch_up()
                    request = calls.request(*token[0], **token[1])
                    self._end(Backward(self.history.calls[-1], request, sys._getframe(2)), error)  # noqa: SLF001
            else:
                for step in token.cleanup:
                    step()
                with self.lock:
                    self._end(token, error)
                    self._running.remove(token)
                    self._origins.backward_ends(threaded=token.threaded)
                if not token.call.nested:
                    self.tracer.backward_ends(token.call, result)
            if error is None:
                self.sampler.forward_begins(self.history.begun)
        except Exception:
            self.give_up()

    def _end(self, backward: Backward, error: BaseException | None) -> None:
        call = backward.call
        call.sequences = range(call.sequences.start, next_sequence())
        if self.active:
            self.listener.backward_ends(backward, error)
        if error is not None:
            call.leaves = None  # it freed an unknown part of its graph
        elif backward.numbers:
            with nodes.unobserved():
                backward.mark(self.history, self.releasing)

    def _parameter_made(self, parameter: torch.Tensor, data: Any, frame: FrameType) -> None:
        try:
            if self.active and not compiler.is_tracing():
                with self.lock, nodes.hidden_from_modes():
                    self.listener.event(self.optimizers.note_parameter(parameter, frame))
                    self.tracer.note_parameter(parameter, data, frame)
                self.sampler.note_change(self.history.step)
        except Exception:
            self.give_up()

    def _wrapped(self, wrapper: torch.nn.Module, frame: FrameType) -> None:
        try:
            if self.active:
                with nodes.hidden_from_modes():
                    replica = Replica(
                        id(wrapper), stacks.caller(frame)[0], *replicas.describe(wrapper)
                    )
                    replica.sizes = replicas.sizes_of(wrapper)
                    replica.group = replicas.group_of(wrapper)
                    replica.methods = module_calls.methods_of(wrapper.get_submodule("module"))
                with self.lock:
                    self.gradients.note_replica(replica, self.undo)
                    self.history.replicas[:] = [*self.history.replicas[-_MOST_REPLICAS:], replica]
                for listener in self.on_replica:
                    listener()
        except Exception:
            self.give_up()

    def optimizer_built(self, optimizer: Optimizer) -> None:
        try:
            if self.active:
                self.catch_up()
                with self.lock, nodes.unobserved():
                    self.optimizers.note_group(optimizer, sys._getframe(1))  # noqa: SLF001
                self.sampler.note_change(self.history.step)
                if not self.history.begun:
                    self.tracer.begin_anew()
        except Exception:
            self.give_up()

    def step_begins(self, optimizer: Optimizer, *, has_closure: bool) -> None:
        try:
            if not has_closure:
                self.tracer.step_begins()
            if self.active:
                with self.lock:
                    self.gradients.step_begins(optimizer, has_closure=has_closure)
        except Exception:
            self.give_up()

    def optimizer_stepped(self, optimizer: Optimizer) -> None:
        try:
            if self.wants_step_begins:
                self.tracer.step_ends()
            if not self.active:
                return
            frame: Any = sys._getframe(2)  # noqa: SLF001
            frame = frame.f_back or frame  # the one that called step()
            if not stacks.users_files.get(frame.f_code.co_filename):
                while not stacks.is_users_frame(frame) and frame.f_back is not None:
                    frame = frame.f_back
            number = self.optimizers.number(
                optimizer
            )  # it may have been built before the watching began
            self._log.append(
                (number, frame.f_code, frame.f_lasti, next_sequence(), self.history.begun)
            )
            if not self.sampler.batch or len(self._log) > 4 * BATCH:
                self.catch_up()
            if self.wants_step_begins:
                with self.lock:
                    self.gradients.step_ends()
        except Exception:
            self.give_up()

    def settle(self) -> None:
        """For callers from outside the hooks."""
        try:
            if self.active:
                self.catch_up()
        except Exception:
            self.give_up()

    def catch_up(self) -> None:
        """Whatever reads the history calls this first."""
        with self.lock:
            self.nodes.repeats.settle()
            log, self._log, self.sampler.batch = self._log, [], 0
            for entry in log:
                (self._note_call if len(entry) == 3 else self._note_update)(*entry)

    def _note_call(self, alike: Call, span: Span, sequence: int) -> None:
        span.step = step = self._step_of(alike.stack, alike.accumulates)
        call = Call(
            span.index,
            step,
            alike.stack,
            alike.accumulates,
            library=alike.library,
            thread=alike.thread,
        )
        call.cell, call.top_sequence, call.sequences = (
            self.cell,
            sequence,
            range(sequence, sequence),
        )
        self.history.calls.append(call)
        self.sampler.count(call)

    def _note_update(
        self, optimizer: int, code: CodeType, instruction: int, sequence: int, before: int
    ) -> None:
        history = self.history
        update = Update(
            optimizer,
            before,
            self.steps.note_update(optimizer),
            stacks.site_at(code, instruction),
            sequence,
        )
        history.updates.append(update)
        history.update_count += 1
        history.stepping.add(optimizer)
        if before == history.begun and (not history.calls or history.calls[-1].was_walked):
            self.listener.event(update)

    def _tick(self, frame: FrameType) -> None:
        if self.active and self.lock.acquire(
            blocking=False
        ):  # inside an op, where PyTorch may hold locks of its own
            try:
                self.catch_up()
                self.listener.event(LongForward(self.nodes.made_in_span), frame)
            finally:
                self.lock.release()
