"""Why a loss has no graph, or does not lead to an input of grad()."""

from collections.abc import Iterable
from dataclasses import dataclass

from gradsan.model.events import Cut, GradModeOff, RequiresGrad, Zero, ZeroGrad
from gradsan.model.failures import Detached, KeptValue, UnusedInput
from gradsan.model.scene import Scene
from gradsan.model.site import Site, innermost


@dataclass
class GradModeStillOff:
    """The backward call itself is inside no_grad."""

    cut: Cut | None


@dataclass
class FilledCache:
    """An object keeps what a region without grad mode computed, and the loss is built from that."""

    cut: Cut
    value: KeptValue


@dataclass
class AllFrozen:
    """No parameter of any optimizer requires grad."""


Cause = GradModeOff | GradModeStillOff | FilledCache | Cut | Zero | AllFrozen | None


def cause(scene: Scene, failure: Detached, trainable: set[int]) -> Cause:
    cut = _cut_that_matters(scene, failure, trainable)
    if not failure.grad_mode:
        switches = scene.history.traced(GradModeOff)
        if switches and not switches[-1].library and scene.call.traced:
            return switches[-1]
        return GradModeStillOff(cut)
    if cut and cut in failure.cuts:
        return _filled_cache(scene, failure, cut) or cut
    if scene.owners and not trainable:
        return cut or AllFrozen()
    return _new_zero(scene) or cut or _last_zero(scene)


def _cut_that_matters(scene: Scene, failure: Detached, trainable: set[int]) -> Cut | None:
    """Of the cuts under the loss, the one that keeps it from the weights that it should train."""
    intended = _intended_leaves(scene)
    working_optimizers = _optimizers_of(trainable, scene)

    def rank(cut: Cut) -> tuple[bool, bool, bool]:
        optimizers = _optimizers_of(cut.leaves, scene)
        is_frozen_beside_others = cut.reason == "frozen" and optimizers <= working_optimizers
        return bool(cut.leaves & intended), not is_frozen_beside_others, bool(optimizers)

    guessed = [cut for cut in failure.guessed if not _only_logs(scene, cut)]
    # Of equals the first wins. A value that comes back from NumPy is a prediction more often than
    # one that was cut on purpose.
    if all(map(_is_deliberate, failure.cuts)):
        return max([*guessed, *failure.cuts], key=rank, default=None)
    return max([*failure.cuts, *guessed], key=rank)


def _intended_leaves(scene: Scene) -> frozenset[int]:
    """The leaves that the call's line reached before, or else those that were cleared for it."""
    reached_before = scene.history.leaves_of(scene.call)
    if reached_before:
        return reached_before
    clearings = scene.history.traced(ZeroGrad, scene.call.index)
    return clearings[-1].leaves if clearings else frozenset()


def _optimizers_of(leaves: Iterable[int], scene: Scene) -> set[int]:
    optimizers: set[int] = set()
    for leaf in leaves:
        optimizers.update(scene.owners.get(leaf, ()))
    return optimizers


def _is_deliberate(cut: Cut) -> bool:
    """Whether the user froze the value or switched grad mode off, and not the function called."""
    if cut.reason == "no-grad":
        return cut.switch is None or cut.switch.stack != cut.stack
    return cut.reason == "frozen"


def _only_logs(scene: Scene, cut: Cut) -> bool:
    """Whether the cut reads a value that an earlier backward() has already trained on."""
    if not cut.terms:
        return False
    for call in reversed(scene.history.calls):
        if call.accumulates and call.index < scene.call.index:
            return max(cut.terms) <= call.top_sequence
    return False


def _filled_cache(scene: Scene, failure: Detached, cut: Cut) -> FilledCache | None:
    """The cut's line made nodes in training, and has now run for another caller, as in eval."""
    if cut.reason not in ("no-grad", "inference"):
        return None
    callers = {stack for stack in list(scene.history.last_made) if stack[:1] == cut.stack[:1]}
    if not callers or cut.stack in callers:
        return None
    for value in failure.kept:
        if cut in value.cuts:
            return FilledCache(cut, value)
    return None


def _new_zero(scene: Scene) -> Zero | None:
    """A zero from a line that made none in the earlier traced steps, whose losses had graphs."""
    index = scene.call.index
    if not any(call.traced and call.index < index for call in scene.history.calls):
        return None
    zeros = scene.history.traced(Zero)
    usual_lines = {zero.stack for zero in zeros if zero.before < index}
    for zero in zeros:
        if zero.stack not in usual_lines:
            return zero
    return None


def _last_zero(scene: Scene) -> Zero | None:
    """A zero that was made after the forward pass had made its last node."""
    call = scene.call
    had_forward_pass = call.index in scene.history.last_made.values()
    if not had_forward_pass:
        return None
    for zero in scene.history.traced(Zero, call.index):
        if zero.sequence == call.sequences.start:
            return zero
    return None


def cut_of_input(scene: Scene, failure: UnusedInput) -> Cut | None:
    """The cut, in this step, between an input that requires grad and the output."""
    reached = {node.leaf.identity for node in scene.graph.nodes if node.leaf}
    if failure.made and failure.leaves <= reached:
        return None
    cuts: list[Cut] = []
    for node in scene.graph.nodes:
        cuts += node.cuts
    for flag in scene.history.traced(RequiresGrad):  # the result of a cut may be a new leaf
        if flag.identity in reached:
            cuts += flag.cuts
    step_began = scene.history.step_began(scene.call)
    for cut in cuts:
        if cut.before >= step_began and failure.leaves <= cut.leaves and not cut.call:
            return cut
    return None


def where_grad_was_required(scene: Scene, failure: UnusedInput) -> Site | None:
    for flag in reversed(scene.history.traced(RequiresGrad)):
        if flag.identity == failure.identity:
            return innermost(flag.stack) if flag.enabled else None
    return None
