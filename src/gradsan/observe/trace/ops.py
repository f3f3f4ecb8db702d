"""Turns each traced call of a torch function into the events that its graph will not show."""

import weakref
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

import torch

from gradsan._torch import module_calls, nodes, replicas
from gradsan.model.events import (
    Call,
    Constant,
    Cut,
    GradModeOff,
    GradWrite,
    HandUpdate,
    Reason,
    RequiresGrad,
    Sources,
    Traced,
    Use,
    Write,
    Zero,
    ZeroGrad,
)
from gradsan.model.graph import SUMS, op_of
from gradsan.model.history import History
from gradsan.model.site import Stack
from gradsan.observe import stacks
from gradsan.observe.graph.numbering import Numbering
from gradsan.observe.graph.records import CUTS
from gradsan.observe.trace.drops import DropWatch
from gradsan.observe.trace.operands import (
    MOST_ITEMS,
    PLAIN,
    Op,
    constant_in,
    is_literal_zero,
    items_in,
)
from gradsan.observe.trace.provenance import (
    UNKNOWN,
    Provenance,
    leaves_under,
    merged,
    terms_under,
    way_down,
)
from gradsan.observe.weights.ledger import GradientWatch

_FOLLOWED = "gradsan.followed"
_TAKES_FORM_ONLY = frozenset(
    {f"{fill}_like" for fill in ("zeros", "ones", "empty", "full", "rand", "randn", "randint")}
    | {"new_zeros", "new_ones", "new_empty", "new_full", "new"}
)
_TAKES_FORM_OF_OTHERS = frozenset({"to", "type_as", "view_as", "expand_as", "reshape_as"})
_REPLACES_VALUES = frozenset({"copy_", "zero_", "fill_", "normal_", "uniform_"})
_BUILDS = frozenset(
    {"tensor", "as_tensor", "asarray", "new_tensor", "Tensor", "new", "scalar_tensor", "full"}
)
_ESCAPES = frozenset({"item", "tolist", "numpy", "__float__", "__int__"})
_DETACHES = frozenset({"detach", "detach_", "data"})
_CLEARS = frozenset({"zero_", "fill_", "_foreach_zero_"})
_STEPS = frozenset({"add", "sub", "__add__", "__sub__"})
_MOST_REMEMBERED = 100_000
_SAYS_CONSTANT = _DETACHES | {"sign", "sgn"}
_NEEDS_READING = _TAKES_FORM_ONLY | _TAKES_FORM_OF_OTHERS | _BUILDS | {"zeros"}


class OpReader:
    def __init__(
        self, history: History, gradients: GradientWatch, emit: Callable[[Traced], None]
    ) -> None:
        self.history, self._emit = history, emit
        self.provenance = Provenance()
        self.followed: frozenset[int] = frozenset()
        self._switch: GradModeOff | None = None
        self._cuts: dict[object, Cut] = {}
        """Those since the last backward call, so that a line in an inner loop makes one."""
        self._gradients = gradients
        self._drops = DropWatch(history)
        self._read: dict[int, int] = {}
        """The leaves whose gradients were read, each by its own id and by that of its memory."""
        self.inference: weakref.WeakKeyDictionary[torch.UntypedStorage, Stack] = (
            weakref.WeakKeyDictionary()
        )
        """Where each inference tensor was made."""
        self._special: dict[str, Callable[[Op, Any, FrameType], None]] = {
            "grad": self._read_grad,
            "grad=": self._set_grad,
            "data=": self._set_data,
            "requires_grad=": self._set_requires_grad,
            "requires_grad_": self._set_requires_grad,
            "_set_grad_enabled": self._set_grad_mode,
        }

    def restart(self) -> None:
        self._cuts.clear()
        self._read.clear()
        if len(self.history.descents) > _MOST_REMEMBERED:
            self.history.descents.clear()
        self.provenance.forget_escapes()

    def forget(self) -> None:
        self._switch = None
        self.restart()
        self.provenance.forget()

    def emit(self, event: Traced) -> None:
        event.before, event.sequence = self.history.begun, nodes.next_sequence()
        self.history.trace.append(event)
        if isinstance(event, ZeroGrad):
            self._gradients.record("cleared", event.leaves)
        self._emit(event)

    def is_uneventful(self, arguments: tuple[Any, ...], result: Any) -> bool:
        """For a call that wrote nothing: whether the graph shows all that it did, as it does for most."""
        if type(result) is not PLAIN[0] or self.followed or self._read or self.history.replicas:
            return False
        for item in arguments:
            if type(item) is not int and not (
                (type(item) is PLAIN[0] or type(item) is PLAIN[1]) and item.requires_grad
            ):
                return False
        return result.requires_grad and bool(arguments) and type(arguments[0]) is not int

    def passes_on(self, name: str, arguments: tuple[Any, ...], result: Any) -> bool:
        """For a call that wrote nothing. True if it only computed with constants, and that has now been noted.

        This is the short way through `read` for the ops of a rollout, a validation or the loading of data.
        """
        if type(result) is not PLAIN[0] or name in _NEEDS_READING or self._read:
            return False
        if result.requires_grad or result.is_inference():
            return False
        carried = UNKNOWN
        for item in arguments:
            if type(item) is int or type(item) is bool:
                continue
            if type(item) is not PLAIN[0] or item.requires_grad:
                return False
            sources = self.provenance.of(item)
            if carried is UNKNOWN:
                carried = sources
            elif sources is not UNKNOWN and sources != carried:
                return False
        if carried is UNKNOWN:
            return True
        for cut in carried.cuts:
            if cut.reason == "gradient":
                return False
        self.provenance.assign(result, carried)
        return True

    def read(self, name: str, op: Op, result: Any, frame: FrameType) -> None:
        if special := self._special.get(name):
            special(op, result, frame)
            return
        outputs = (
            [result]
            if type(result) is PLAIN[0]
            else [x for x in items_in([result]) if type(x) in PLAIN]
        )
        if (versions := list(map(nodes.version, op.tensors))) != op.versions:
            written = [
                one
                for one, was, now in zip(op.tensors, op.versions, versions, strict=True)
                if now != was
            ]
            for tensor in (
                written if name.startswith("_foreach") else written[:1]
            ):  # the others may be views of it
                self._note_write(name, tensor, frame)
                outputs.append(tensor)
        if (
            name in _ESCAPES
            and op.tensors
            and frame.f_globals.get("__name__") != "torch._tensor_str"
        ):
            sources = self._sources(name, op, "number", frame)
            if sources is not UNKNOWN and frame.f_code.co_name != "__format__":
                self.provenance.escape(result, sources)
        if self._read and name in _STEPS and op.tensors:
            self._note_descent(name, op, frame)
        if (
            op.attached
            and self.history.replicas
            and (torch.is_grad_enabled() or self._is_checkpointed)
        ):
            self._note_uses(op, frame)
        for output in outputs:
            self._note_output(name, op.behind(output) if len(outputs) > 1 else op, output, frame)

    def _note_output(self, name: str, op: Op, output: torch.Tensor, frame: FrameType) -> None:
        if not output.requires_grad:
            self._note_constant(name, op, output, frame)
        elif not op.attached or (
            name == "tensor" and output.is_leaf
        ):  # torch.tensor(x, requires_grad=True)
            self.provenance.assign(output, sources := self._sources(name, op, "rebuild", frame))
            self.emit(RequiresGrad(stacks.caller(frame)[0], id(output), True, sources.cuts))
        elif len(op.attached) < len(op.items) or self.followed:
            self._note_operands(name, op, output, frame)

    def _carried(self, name: str, op: Op) -> Sources:
        """What the operands without a graph come from."""
        if name in _TAKES_FORM_ONLY:
            return UNKNOWN
        provenance, found = self.provenance, []
        if name in _BUILDS and not op.tensors:
            return provenance.of_data(op.items)
        for item in (
            op.items[:1] if name in _TAKES_FORM_OF_OTHERS else op.items[name in _REPLACES_VALUES :]
        ):
            if type(item) is float:
                found.append(provenance.of_number(item))
            elif (type(item) is PLAIN[0] or type(item) is PLAIN[1]) and not item.requires_grad:
                found.append(provenance.of(item))
        return (
            merged([sources for sources in found if sources is not UNKNOWN]) if found else UNKNOWN
        )

    def _note_operands(self, name: str, op: Op, output: torch.Tensor, frame: FrameType) -> None:
        cuts, guessed = self._carried(name, op)
        are_numbers = set(map(torch.Tensor.numel, op.tensors)) == {1}
        if not (cuts or self.followed or are_numbers) or not torch.is_grad_enabled():
            return
        if (node := nodes.settled_grad_fn(output)) is None:
            return
        if are_numbers and op_of(node.name()) in SUMS:
            value = None if cuts else constant_in(op, bool(guessed))
            if cuts or guessed or value is not None:
                self.emit(Constant(stacks.caller(frame)[0], nodes.sequence(node), cuts, value))
        elif cuts and op_of(node.name()) in SUMS:
            # Of larger tensors, only torch.tensor() of others is suspect: the rest are mostly targets and baselines.
            rebuilt = tuple(cut for cut in cuts if cut.reason == "rebuild")
            if rebuilt:
                self.emit(Constant(stacks.caller(frame)[0], nodes.sequence(node), rebuilt))
        if cuts:
            node.metadata[CUTS] = (*node.metadata.get(CUTS, ()), *cuts)
        if self.followed:
            made = filter(None, map(nodes.settled_grad_fn, op.attached))
            inherited = [other.metadata.get(_FOLLOWED, ()) for other in made]
            if leaves := self.followed.intersection(map(id, op.attached)).union(*inherited):
                node.metadata[_FOLLOWED] = leaves
                self.emit(use := Use(stacks.caller(frame)[0], leaves))
                self._drops.watch(output, use, frame)

    def _note_uses(self, op: Op, frame: FrameType) -> None:
        for replica in self.history.replicas:
            if leaves := frozenset(key for key in map(id, op.attached) if key in replica.names):
                use = Use(stacks.caller(frame)[0], leaves, before=self.history.begun)
                replica.uses.update(dict.fromkeys(leaves, use))
                replica.was_called |= replicas.is_in_wrapper()
                if not (replica.was_called or leaves <= replica.entries.keys()):
                    entry = stacks.caller(module_calls.outside(frame, replica.methods))[0]
                    replica.entries.update(dict.fromkeys(leaves, entry))

    @property
    def _is_checkpointed(self) -> bool:
        return self._switch is not None and self._switch.library == "torch.utils.checkpoint"

    def _note_constant(self, name: str, op: Op, output: torch.Tensor, frame: FrameType) -> None:
        if output.is_inference() and (memory := nodes.memory_of(output)) is not None:
            self.inference.setdefault(memory, stacks.caller(frame)[0])
        is_discrete = not (output.is_floating_point() or output.is_complex())
        reason: Reason = (
            "detach" if name in _DETACHES else "rebuild" if name in _BUILDS else "discrete"
        )
        sources = self._sources(name, op, reason, frame)
        if not sources.cuts and is_literal_zero(name, op, output):
            self.emit(Zero(stacks.caller(frame)[0]))
        if sources is UNKNOWN and name not in _REPLACES_VALUES:
            return
        is_meant = is_discrete or name in _SAYS_CONSTANT or not torch.is_grad_enabled()
        if (
            is_meant and frame.f_globals.get("__name__") != "torch.autograd.functional"
        ):  # jacobian() detaches its own
            sources = Sources(
                tuple(cut for cut in sources.cuts if cut.reason != "gradient"), sources.guessed
            )
        self.provenance.assign(output, sources)

    def _sources(self, name: str, op: Op, reason: Reason, frame: FrameType) -> Sources:
        carried, attached = self._carried(name, op), op.attached
        if name in _TAKES_FORM_OF_OTHERS:
            attached = [tensor for tensor in attached if tensor is op.items[0]]
        if not attached or name in _TAKES_FORM_ONLY:
            return carried
        if reason == "discrete" and (
            torch.is_inference_mode_enabled() or not torch.is_grad_enabled()
        ):
            reason = "inference" if torch.is_inference_mode_enabled() else "no-grad"
            switch = self._switch if reason == "no-grad" else None
            for cut in carried.cuts:  # all that one region computes is one cut
                if (
                    cut.reason == reason
                    and cut.switch is switch
                    and cut.before == self.history.begun
                ):
                    cut.leaves |= leaves_under(attached)
                    return carried
        own = Sources((cut := self.cut(reason, name, leaves_under(attached), frame),))
        numbering = Numbering(self.history)
        if not cut.terms and reason not in ("no-grad", "inference"):
            cut.way = way_down(attached[0], numbering)
        if len(cut.terms) < MOST_ITEMS:
            cut.terms |= terms_under(attached, numbering)
        return merged([own, carried] if attached[0] is op.tensors[0] else [carried, own])

    def cut(self, reason: Reason, op: str, leaves: frozenset[int], frame: FrameType) -> Cut:
        switch = self._switch if reason == "no-grad" else None
        stack = switch.stack if switch and self._is_checkpointed else stacks.caller(frame)[0]
        if (cut := self._cuts.get(key := (reason, stack))) is None:
            cut = self._cuts[key] = Cut(stack, reason, op, leaves, switch)
            self.emit(cut)
        elif not leaves <= cut.leaves:
            cut.leaves |= leaves
        return cut

    def note_gradients(self, call: Call, gradients: Iterable[Any], stack: Stack) -> None:
        """`stack` is where the program got them."""
        if (cut := self._cuts.get(key := (call, stack))) is None:
            cut = self._cuts[key] = Cut(
                stack, "gradient", call.api, call.depends or frozenset(), call=call
            )
            self.emit(cut)
        for gradient in gradients:
            if type(gradient) is PLAIN[0] and not gradient.requires_grad:
                self.provenance.assign(gradient, Sources((cut,)))

    def _note_write(self, name: str, tensor: torch.Tensor, frame: FrameType) -> None:
        if frame.f_code.co_name == "_load_from_state_dict" and (
            made := self.history.parameters.get(id(tensor))
        ):
            made.is_copy = True
        through_data = not tensor.requires_grad and [
            cut.op for cut in self.provenance.of(tensor).cuts[:1]
        ] == ["data"]
        self.emit(
            Write(
                stacks.caller(frame)[0],
                name,
                nodes.storage_of(tensor)[0],
                torch.is_grad_enabled(),
                through_data,
            )
        )
        if leaf := self._gradients.leaf_of(tensor):
            stack, is_whole = stacks.caller(frame)[0], tensor.nbytes == nodes.storage_of(tensor)[1]
            self.emit(
                ZeroGrad(stack, frozenset({leaf}))
                if name in _CLEARS and is_whole
                else GradWrite(stack, leaf)
            )
        else:
            self._note_update(tensor, frame)

    def _note_update(self, tensor: torch.Tensor, frame: FrameType) -> None:
        if leaf := self._read.pop(id(nodes.memory_of(tensor)), None) or self._read.pop(
            id(tensor), None
        ):
            self.emit(HandUpdate(stacks.caller(frame)[0], leaf))

    def _note_descent(self, name: str, op: Op, frame: FrameType) -> None:
        leaf = self._read.get(id(nodes.memory_of(op.tensors[0])))
        if not leaf:
            return
        cuts = [cut for one in op.tensors[1:] for cut in self.provenance.of(one).cuts]
        # Under no_grad a value is not followed back to the gradient that it comes from.
        is_subtracted = (
            name in ("sub", "__sub__") and len(op.tensors) > 1 and not torch.is_grad_enabled()
        )
        if is_subtracted or any(cut.reason == "gradient" for cut in cuts):
            self.history.descents[leaf] = stacks.caller(frame)[0]

    def _set_data(self, op: Op, result: None, frame: FrameType) -> None:
        if op.tensors:
            self._note_update(op.tensors[0], frame)

    def _read_grad(self, op: Op, gradient: Any, frame: FrameType) -> None:
        if (
            gradient is None
            or not op.tensors
            or not self._gradients.note_read(op.tensors[0], gradient, frame)
        ):
            return
        leaf, own = id(op.tensors[0]), nodes.memory_of(op.tensors[0])
        if own is not None and type(gradient) in PLAIN:
            self._read[id(own)] = self._read[leaf] = leaf
        if call := next((call for call in reversed(self.history.calls) if call.accumulates), None):
            self.note_gradients(call, [gradient], stacks.caller(frame)[0])

    def _set_grad(self, op: Op, result: None, frame: FrameType) -> None:
        if op.tensors and op.items[1] is None:
            self.emit(ZeroGrad(stacks.caller(frame)[0], frozenset({id(op.tensors[0])})))
        elif op.tensors:
            self._gradients.record("replaced", [id(op.tensors[0])])
            self.emit(GradWrite(stacks.caller(frame)[0], id(op.tensors[0])))

    def _set_requires_grad(self, op: Op, result: Any, frame: FrameType) -> None:
        if not op.tensors or (tensor := op.tensors[0]).requires_grad == bool(op.attached):
            return
        cuts = self.provenance.of(tensor).cuts if tensor.requires_grad else ()
        self.emit(RequiresGrad(stacks.caller(frame)[0], id(tensor), tensor.requires_grad, cuts))
        if not tensor.requires_grad:
            cut = self.cut("frozen", "requires_grad", frozenset({id(tensor)}), frame)
            self.provenance.assign(tensor, Sources((cut,)))

    def _set_grad_mode(self, op: Op, result: None, frame: FrameType) -> None:
        if op.items[0]:
            self._switch = None
        elif self._switch is None:
            self._switch = GradModeOff(*stacks.caller(frame))
            self.emit(self._switch)
