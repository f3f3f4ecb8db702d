"""Measures, in the trial of a fix, the gradients that each backward call and update has."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch.nn import Parameter
from torch.optim import Optimizer

from gradsan._torch import calls, compiler, hiding, nodes, optimizers, scaling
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
        self.recorder = recorder
        self.history = recorder.history
        self.fault = fault
        self.snapshots = snapshots
        self.measures: list[Measure] = []
        self.updates = 0
        self._depth = 0
        self._open: Measure | None = None
        self._counts: dict[int, int] = {}

    def install(self, undo: ExitStack) -> None:
        """Must come before the recorder's, so that a call has its step when it gets here."""
        compiler.hide(Measuring.backward_begins, Measuring.backward_ends)
        calls.observe_backward(self, undo)
        optimizers.observe(self, undo)
        scaling.observe_steps(self._scaler_steps, undo)

    def keys(self, leaves: Iterable[torch.Tensor]) -> list[str]:
        """A name for each leaf that is the same in another run of the program."""
        positions = {}
        for number, held in self.recorder.optimizers.held().items():
            for i, leaf in enumerate(held):
                positions[id(leaf)] = f"held {number}.{i}"
        return [self._key(leaf, positions.get(id(leaf))) for leaf in leaves]

    def _key(self, leaf: torch.Tensor, position: str | None) -> str:
        """By when a parameter was made, else by its position in an optimizer, else by values."""
        is_parameter = isinstance(leaf, Parameter)
        if leaf.requires_grad and (is_parameter or position):
            self.snapshots.trained.add(id(leaf))
        made = self.history.parameters.get(id(leaf))
        if is_parameter and made:
            return f"parameter {made.number}"
        if position:
            return position
        return f"leaf {tuple(leaf.shape)} {sum(sketch(leaf).sums):.4g}"

    def _begin(self, what: str) -> Measure | None:
        step = max(self.history.step, 1)
        is_sampled = step <= FIRST_STEPS or step % STRIDE == 0
        if not is_sampled or not self.recorder.sampler.threads.is_single:
            return None
        self._counts[step] = self._counts.get(step, 0) + 1
        return Measure(step, what) if self._counts[step] <= _MOST_IN_A_STEP else None

    @contextmanager
    def _looking(self) -> Iterator[None]:
        try:
            with hiding.unobserved():
                yield
        except Exception:
            self.fault("measuring gradients")

    def backward_begins(self, arguments: tuple[Any, ...], options: dict[str, Any]) -> object:
        if compiler.is_tracing() or not self.recorder.active:
            return None
        request = calls.request(*arguments, **options)
        hooks = ExitStack()
        self._depth += 1
        with self._looking():
            if self._depth == 1:
                self._outermost_call_begins(request)
            if self._open:
                self._add_hooks(request, self._open, hooks)
        return request, hooks

    def _outermost_call_begins(self, request: calls.Request) -> None:
        self.snapshots.call_begins(self.history.step, partial(_loss, request))
        self._open = self._begin("backward" if request.accumulates else "grad")
        if self._open:
            self._open.loss = _loss(request)
            self._open.scaled = self.history.calls[-1].is_scaled

    def _add_hooks(self, request: calls.Request, measure: Measure, hooks: ExitStack) -> None:
        graph = _walk(request)
        for node in graph:
            if node.name() == "ToCopyBackward0":
                handle = node.register_prehook(partial(self._note_cast, measure))
                hooks.callback(handle.remove)
        sinks = _leaf_nodes(graph) if request.accumulates else []
        keys = self.keys(sink.variable for sink in sinks)
        for sink, key in zip(sinks, keys, strict=True):
            handle = sink.register_prehook(partial(self._receive, measure, key))
            hooks.callback(handle.remove)

    def _note_cast(self, measure: Measure, gradients: tuple[torch.Tensor | None, ...]) -> None:
        """Under autocast, only the casts show half precision.

        The gradient is asked, since a node does not tell its dtype before torch 2.5.
        """
        with self._looking():
            if gradients[0] is not None and is_coarse(gradients[0]):
                measure.coarse = True

    def _receive(
        self, measure: Measure, key: str, gradients: tuple[torch.Tensor | None, ...]
    ) -> None:
        with self._looking():
            gradient = gradients[0]
            if gradient is None:
                return
            total = sketch(gradient)
            if key in measure.gradients:
                total = measure.gradients[key] + total
            measure.gradients[key] = total
            if is_coarse(gradient):
                measure.coarse = True

    def backward_ends(self, token: Any, result: Any, error: BaseException | None) -> None:
        if token is None:
            return
        request, hooks = token
        hooks.close()
        self._depth -= 1
        if self._depth:
            return
        measure = self._open
        self._open = None
        with self._looking():
            if error is not None:
                measure = self._failure(request, measure)
            elif measure and not request.accumulates:
                self._receive_returned(measure, request, result)
            if measure:
                self.measures.append(measure)

    def _failure(self, request: calls.Request, begun: Measure | None) -> Measure:
        """Stands for a call that raised. It lists the leaves that were to get a gradient."""
        if request.inputs:
            keys = self.keys(leaf for leaf in request.inputs if isinstance(leaf, Parameter))
        else:
            keys = self.keys(node.variable for node in _leaf_nodes(_walk(request)))
        loss = begun.loss if begun else None
        return Measure(self.history.step, "failed", dict.fromkeys(keys, Sketch()), loss)

    def _receive_returned(self, measure: Measure, request: calls.Request, result: Any) -> None:
        parameters = []
        gradients = []
        for leaf, gradient in zip(request.inputs, result, strict=True):
            if isinstance(leaf, Parameter):
                parameters.append(leaf)
                gradients.append(gradient)
        for key, gradient in zip(self.keys(parameters), gradients, strict=True):
            self._receive(measure, key, (gradient,))

    def optimizer_built(self, optimizer: Optimizer) -> None:
        pass

    def step_begins(self, optimizer: Optimizer, *, has_closure: bool) -> None:
        pass

    @contextmanager
    def _scaler_steps(self, optimizer: Optimizer) -> Iterator[None]:
        """After an overflow a GradScaler skips the step. It counts, as the program asked for it."""
        updates = self.updates
        yield
        if self.updates == updates and isinstance(optimizer, Optimizer):
            self.optimizer_stepped(optimizer)

    def optimizer_stepped(self, optimizer: Optimizer) -> None:
        self.updates += 1
        self.snapshots.updated()
        measure = self._begin("update")
        if measure is None:
            return
        with self._looking():
            parameters = parameters_of(optimizer)
            measure.held = self.keys(parameters)
            for key, parameter in zip(measure.held, parameters, strict=True):
                if parameter.is_leaf:
                    self._receive(measure, key, (parameter.grad,))
            self.measures.append(measure)


def _loss(request: calls.Request) -> float:
    tensors = [output for output in request.outputs if isinstance(output, torch.Tensor)]
    return float(sum(sum(sketch(tensor).sums) for tensor in tensors))


def _walk(request: calls.Request) -> list[LiveNode]:
    """Empty if the graph is too large."""
    return list(nodes.walk(nodes.nodes_of(request.outputs), MOST_NODES) or ())


def _leaf_nodes(graph: list[LiveNode]) -> list[LiveNode]:
    return [node for node in graph if type(node) is ACCUMULATE_GRAD]
