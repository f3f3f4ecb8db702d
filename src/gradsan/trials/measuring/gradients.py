"""In the trial of a fix: what each backward call sends to each parameter, and what each update follows."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch.nn import Parameter
from torch.optim import Optimizer

from gradsan._torch import calls, compiler, nodes, optimizers, scaling
from gradsan._torch.nodes import ACCUMULATE_GRAD, LiveNode
from gradsan._torch.optimizers import parameters_of
from gradsan.model.trial import FIRST_STEPS, STRIDE, Measure, Sketch
from gradsan.observe.graph.backward import MOST_NODES
from gradsan.observe.recorder import Recorder
from gradsan.observe.weights.sketches import is_coarse, sketch
from gradsan.trials.measuring.snapshots import Snapshots

_MOST_IN_A_STEP = 200


class Measuring:
    wants_step_begins = False

    def __init__(
        self, recorder: Recorder, fault: Callable[[str], None], snapshots: Snapshots
    ) -> None:
        self.recorder, self.history, self.fault = recorder, recorder.history, fault
        self.snapshots = snapshots
        self.measures: list[Measure] = []
        self.updates = 0
        self._depth = 0
        self._open: Measure | None = None
        self._counts: dict[int, int] = {}

    def install(self, undo: ExitStack) -> None:
        """Before the recorder, so that a call has its step when it gets here."""
        compiler.hide(Measuring.backward_begins, Measuring.backward_ends)
        calls.observe_backward(self, undo)
        optimizers.observe(self, undo)
        scaling.observe_steps(self._scaler_steps, undo)

    def keys(self, leaves: Iterable[torch.Tensor]) -> list[str]:
        """A parameter is known by when it was made; another leaf by its place in an optimizer, or by its values."""
        held = self.recorder.optimizers.held()
        places = {
            id(leaf): f"held {number}.{i}" for number in held for i, leaf in enumerate(held[number])
        }

        def key(leaf: torch.Tensor) -> str:
            if leaf.requires_grad and (isinstance(leaf, Parameter) or id(leaf) in places):
                self.snapshots.trained.add(id(leaf))
            if isinstance(leaf, Parameter) and (made := self.history.parameters.get(id(leaf))):
                return f"parameter {made.number}"
            return places.get(id(leaf)) or f"leaf {tuple(leaf.shape)} {sum(sketch(leaf).sums):.4g}"

        return list(map(key, leaves))

    def _begin(self, what: str) -> Measure | None:
        step = max(self.history.step, 1)
        if (step > FIRST_STEPS and step % STRIDE) or not self.recorder.sampler.threads.is_single:
            return None
        self._counts[step] = self._counts.get(step, 0) + 1
        return Measure(step, what) if self._counts[step] <= _MOST_IN_A_STEP else None

    @contextmanager
    def _looking(self) -> Iterator[None]:
        try:
            with nodes.unobserved():
                yield
        except Exception:
            self.fault("measuring gradients")

    def backward_begins(self, arguments: tuple[Any, ...], options: dict[str, Any]) -> object:
        if compiler.is_tracing() or not self.recorder.active:
            return None
        request, hooks = calls.request(*arguments, **options), ExitStack()
        self._depth += 1
        with self._looking():
            if self._depth == 1:
                self.snapshots.call_begins(self.history.step, partial(_loss, request))
                self._open = self._begin("backward" if request.accumulates else "grad")
            if measure := self._open:
                if self._depth == 1:
                    measure.loss = _loss(request)
                    measure.scaled = self.history.calls[-1].is_scaled
                graph = _walk(request)
                for node in graph:
                    if node.name() == "ToCopyBackward0":
                        hooks.callback(
                            node.register_prehook(partial(self._note_cast, measure)).remove
                        )
                sinks = [
                    node for node in graph if type(node) is ACCUMULATE_GRAD and request.accumulates
                ]
                for sink, key in zip(
                    sinks, self.keys(sink.variable for sink in sinks), strict=True
                ):
                    hooks.callback(
                        sink.register_prehook(partial(self._receive, measure, key)).remove
                    )
        return request, hooks

    def _note_cast(self, measure: Measure, gradients: tuple[torch.Tensor | None, ...]) -> None:
        """Under autocast, only the casts show half precision. Before torch 2.5 a node does not tell its dtype."""
        with self._looking():
            if (gradient := gradients[0]) is not None:
                measure.coarse |= is_coarse(gradient)

    def _receive(
        self, measure: Measure, key: str, gradients: tuple[torch.Tensor | None, ...]
    ) -> None:
        with self._looking():
            if (gradient := gradients[0]) is not None:
                new = sketch(gradient)
                measure.gradients[key] = (
                    measure.gradients[key] + new if key in measure.gradients else new
                )
                measure.coarse |= is_coarse(gradient)

    def backward_ends(self, token: Any, result: Any, error: BaseException | None) -> None:
        if token is None:
            return
        request, hooks = token
        hooks.close()
        self._depth -= 1
        if self._depth:
            return
        measure, self._open = self._open, None
        with self._looking():
            if error is not None:
                wanted = request.inputs or [
                    node.variable for node in _walk(request) if type(node) is ACCUMULATE_GRAD
                ]
                keys = self.keys(
                    one for one in wanted if isinstance(one, Parameter) or not request.inputs
                )
                loss = measure.loss if measure else None
                measure = Measure(self.history.step, "failed", dict.fromkeys(keys, Sketch()), loss)
            elif measure and not request.accumulates:
                pairs = [
                    pair
                    for pair in zip(request.inputs, result, strict=True)
                    if isinstance(pair[0], Parameter)
                ]
                for key, (_, gradient) in zip(
                    self.keys(leaf for leaf, _ in pairs), pairs, strict=True
                ):
                    self._receive(measure, key, (gradient,))
            if measure:
                self.measures.append(measure)

    def optimizer_built(self, optimizer: Optimizer) -> None:
        pass

    def step_begins(self, optimizer: Optimizer, *, has_closure: bool) -> None:
        pass

    @contextmanager
    def _scaler_steps(self, optimizer: Optimizer) -> Iterator[None]:
        """After an overflow a GradScaler skips the step. The program asked for it all the same, so it counts."""
        updates = self.updates
        yield
        if self.updates == updates and isinstance(optimizer, Optimizer):
            self.optimizer_stepped(optimizer)

    def optimizer_stepped(self, optimizer: Optimizer) -> None:
        self.updates += 1
        self.snapshots.updated()
        if measure := self._begin("update"):
            with self._looking():
                measure.held = self.keys(parameters := parameters_of(optimizer))
                for key, parameter in zip(measure.held, parameters, strict=True):
                    self._receive(measure, key, (parameter.grad if parameter.is_leaf else None,))
                self.measures.append(measure)


def _loss(request: calls.Request) -> float:
    return float(
        sum(sum(sketch(one).sums) for one in request.outputs if isinstance(one, torch.Tensor))
    )


def _walk(request: calls.Request) -> list[LiveNode]:
    roots = [node for node in map(nodes.node_of, request.outputs) if node is not None]
    return list(nodes.walk(roots, MOST_NODES) or ())
