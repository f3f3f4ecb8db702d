"""Installs PyTorch's callbacks, and records backward calls.

No callback may raise into the user's program, so each catches its own faults and gives up.
"""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any, Protocol

from gradsan._torch import (
    calls,
    compiler,
    hiding,
    nodes,
    optimizers,
    origins,
    replicas,
)
from gradsan._torch.nodes import LiveNode, next_sequence
from gradsan._torch.tensor_info import is_finite_loss
from gradsan.model.events import Call, LongForward
from gradsan.model.history import History
from gradsan.model.tables import bound_by_line
from gradsan.observe import stacks
from gradsan.observe.call_log import CallLog
from gradsan.observe.graph import workers
from gradsan.observe.graph.backward import Backward
from gradsan.observe.graph.nodes import NodeRecorder
from gradsan.observe.losses import LossWatch
from gradsan.observe.sampler import Sampler
from gradsan.observe.trace.tracer import Tracer
from gradsan.observe.weights.ledger import GradientWatch
from gradsan.observe.weights.optimizers import Optimizers
from gradsan.observe.weights.recorder import WeightRecorder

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
        self.history = history
        self.sampler = sampler
        self.listener = listener
        self.nodes = NodeRecorder(history, sampler, self._forward_grows, self.give_up)
        self.gradients = GradientWatch(history, sampler.threads)
        self.tracer = Tracer(
            history, sampler, self.gradients, listener.event, lambda: listener.fault("tracing")
        )
        self.optimizers = Optimizers(history)
        self.log = CallLog(history, sampler.schedule, self.optimizers, listener.event)
        self.weights = WeightRecorder(self)
        self.active = False
        self.releasing: set[LiveNode] = set()
        """The nodes that the coming call frees, though it retains its graph."""
        self.undo = ExitStack()
        self.lock = _lock
        self._losses = LossWatch(sampler.schedule)
        self._origins = origins.Origins()
        self._running: list[Backward] = []
        self._earlier_calls: dict[tuple[int, ...], Call] = {}
        """One for each stack that leads to a backward call. A logged call is taken to be alike."""

    def start(self, *, parameters: bool, wrappers: bool) -> list[str]:
        """Gives what it cannot do with this PyTorch."""
        self.active = True
        self._origins = origins.choose()
        self.undo.callback(self.tracer.stop)
        lacking = []
        if type(self._origins) is origins.Origins:
            lacking.append("tell where nodes are made")
        for ability, install in self._installers(parameters=parameters, wrappers=wrappers):
            try:
                install()
            except Exception as error:
                lacking.append(f"{ability} ({error})")
                if ability == "trace":
                    self.tracer.is_wanted = False
        return lacking

    def _installers(
        self, *, parameters: bool, wrappers: bool
    ) -> Iterator[tuple[str, Callable[[], object]]]:
        undo = self.undo
        note = self.nodes.note
        weights = self.weights
        callbacks = (Recorder.backward_begins, Recorder.backward_ends, note)
        yield "stay hidden from torch.compile", lambda: compiler.hide(*callbacks, required=True)
        yield (
            "tell where nodes are made",
            lambda: self._origins.install(note, self.nodes.may_be_deep, undo),
        )
        yield "record less in loops", lambda: self.nodes.repeats.use(self._origins, undo)
        yield (
            "see backward calls, so it will find nothing",
            lambda: calls.observe_backward(self, undo),
        )
        yield "see optimizers", lambda: optimizers.observe(weights, undo)
        yield "see a GradScaler", lambda: self.gradients.install(undo)
        if parameters:
            yield (
                "see new parameters",
                lambda: calls.observe_parameters(weights.parameter_made, undo),
            )
        if wrappers:
            yield "see DDP", lambda: replicas.observe(weights.wrapped_in_ddp, undo)
        yield "trace", self.tracer.install

    def stop(self) -> None:
        self.active = False
        self.undo.close()
        self._origins.leave.close()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """For passes that gradsan runs itself."""
        was_active = self.active
        self.active = False
        try:
            with self.tracer.paused():
                yield
        finally:
            self.active = was_active

    def give_up(self) -> None:
        """Called while an exception of gradsan's own is being handled, perhaps inside an op."""
        if not self.active:
            return
        self.active = False
        self.tracer.is_wanted = False
        self.listener.fault("watching")
        self.undo.close()

    def backward_begins(self, arguments: tuple[Any, ...], options: dict[str, Any]) -> object:
        """Gives what `backward_ends` needs: a Backward, or the arguments of a logged call."""
        if not self.active:
            return None
        frame = sys._getframe(2)  # noqa: SLF001
        try:
            key = stacks.key_of(frame)
            if self.sampler.calls_to_log and self._logs(key, arguments):
                return arguments, options
            with self.lock:
                self.catch_up()
                self.weights.wants_step_begins = True
                if compiler.is_tracing():
                    return None
                bound_by_line(self.nodes.repeats.open)
                self.nodes.repeats.open.update(key)
                backward = self._begin(calls.request(*arguments, **options), frame)
            if self.sampler.calls_to_log:
                bound_by_line(self._earlier_calls)
                self._earlier_calls[key] = backward.call
            return backward
        except Exception:
            self.give_up()
            return None

    def _logs(self, key: tuple[int, ...], arguments: tuple[Any, ...]) -> bool:
        """Adds the call to the log, unless something about it needs a look now."""
        earlier = self._earlier_calls.get(key)
        if earlier is None:
            return False
        outputs, _, retains = arguments[:3]
        if retains or not outputs or not is_finite_loss(outputs[0]):
            return False
        self.weights.wants_step_begins = False
        self.sampler.calls_to_log -= 1
        self.log.entries.append((self.log.add_call, earlier, self.nodes.span, next_sequence()))
        self.history.begun += 1
        self.nodes.end_span(None, self.history.begun)
        self._origins.backward_begins(threaded=False)
        return True

    def describe(self, request: calls.Request, frame: FrameType) -> Backward:
        """The call that would come next."""
        stack, library = stacks.caller(frame)
        nested = bool(self._running) and nodes.running_node() is not None
        if nested:
            outer = self._running[-1]
            frame = outer.frame
            stack = outer.call.stack
            step = outer.call.step
        else:
            self.sampler.threads.add_current()
            step = self.log.step_of(stack, request.accumulates)
        if self.sampler.threads.device_made_nodes:
            top_sequence = workers.top_sequence(request.outputs)
        else:
            top_sequence = nodes.top_sequence(request.outputs)
        call = Call(
            self.history.begun,
            step,
            stack,
            request.accumulates,
            request.retains,
            request.creates,
            library,
            nested,
            thread=threading.get_ident(),
            cell=self.log.cell,
            top_sequence=top_sequence,
        )
        return Backward(call, request, frame)

    def _begin(self, request: calls.Request, frame: FrameType) -> Backward:
        backward = self.describe(request, frame)
        call = backward.call
        self.history.begun += 1
        self.tracer.backward_begins(call)
        self.gradients.call_begins(call)
        if not call.nested:
            self._losses.check(backward)
        self._walk_if_due(backward)
        self.listener.backward_begins(backward)

        self.nodes.end_span(call.step, self.history.begun)
        self.history.calls.append(call)
        self._running.append(backward)
        threads = self.sampler.threads
        if request.creates and workers.follow_worker(backward):
            threads.device_made_nodes = True
        self.sampler.plan_after(call, len(self.nodes.live_spans))
        if self._losses.awaits_recovery:
            self.sampler.calls_to_log = 0

        # Anomaly mode has to stay on for another thread's forward pass. But it then ties each node
        # that this pass makes to its parent, which would leak a graph that is retained.
        backward.threaded = not call.retains and threads.are_several_alive
        self._origins.backward_begins(threaded=backward.threaded)
        call.sequences = range(next_sequence(), sys.maxsize)
        return backward

    def _walk_if_due(self, backward: Backward) -> None:
        call = backward.call
        history = self.history
        schedule = self.sampler.schedule
        may_be_freed = False
        if call.nested:
            is_due = bool(self._running[-1].numbers)  # a nested pass is walked with its outer one
        else:
            if history.calls:
                may_be_freed = schedule.walks_to_see_what_is_freed(call, history.calls[-1])
            is_due = schedule.walks(call)
        if not (is_due or may_be_freed or self.releasing):
            return
        with hiding.unobserved():
            backward.walk(history)
            schedule.budget.spend(len(backward.numbers))
            self.nodes.repeats.name_nodes(backward.numbers)
            if call.traced:
                self.tracer.note_rewrapped(call, backward.leaves)
            if may_be_freed and backward.numbers:
                backward.note_freed(history)

    def backward_ends(self, token: Any, result: Any, error: BaseException | None) -> None:
        if token is None:
            return
        try:
            if type(token) is tuple:
                self._origins.backward_ends(threaded=False)
                if error is not None and self.active:
                    self._logged_call_failed(token, error, sys._getframe(2))  # noqa: SLF001
            else:
                self._recorded_call_ends(token, result, error)
            if error is None:
                self.sampler.forward_begins(self.history.begun)
        except Exception:
            self.give_up()

    def _logged_call_failed(self, token: Any, error: BaseException, frame: FrameType) -> None:
        self.catch_up()
        arguments, options = token
        request = calls.request(*arguments, **options)
        self._end(Backward(self.history.calls[-1], request, frame), error)

    def _recorded_call_ends(
        self, backward: Backward, result: Any, error: BaseException | None
    ) -> None:
        for clean_up in backward.cleanup:
            clean_up()
        with self.lock:
            self._end(backward, error)
            self._running.remove(backward)
            self._origins.backward_ends(threaded=backward.threaded)
        if not backward.call.nested:
            self.tracer.backward_ends(backward.call, result)

    def _end(self, backward: Backward, error: BaseException | None) -> None:
        call = backward.call
        call.sequences = range(call.sequences.start, next_sequence())
        if self.active:
            self.listener.backward_ends(backward, error)
        if error is not None:
            call.leaves = None  # it ran an unknown part of its graph, so it counts as not walked
        elif backward.numbers:
            with hiding.unobserved():
                backward.mark(self.history, self.releasing)

    def settle(self) -> None:
        """`catch_up`, for callers from outside the callbacks. It does not raise."""
        try:
            if self.active:
                self.catch_up()
        except Exception:
            self.give_up()

    def catch_up(self) -> None:
        """Whatever reads the history calls this first."""
        with self.lock:
            self.nodes.repeats.settle()
            self.sampler.calls_to_log = 0
            self.log.work_off()

    def _forward_grows(self, frame: FrameType) -> None:
        # This runs inside an op, where PyTorch may hold locks, so waiting could deadlock.
        if not self.active or not self.lock.acquire(blocking=False):
            return
        try:
            self.catch_up()
            self.listener.event(LongForward(self.nodes.made_in_span), frame)
        finally:
            self.lock.release()
