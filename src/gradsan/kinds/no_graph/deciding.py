"""Why a loss has no graph, or does not lead to an input of grad()."""

from dataclasses import dataclass

from gradsan.model.events import Cut, GradModeOff, RequiresGrad, Zero, ZeroGrad
from gradsan.model.failures import Detached, KeptValue, UnusedInput
from gradsan.model.scene import Scene


@dataclass
class GradModeStillOff:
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
    """Of the cuts on the way to the loss, the one that keeps it from the weights that it is meant to train."""
    cleared = scene.history.traced(ZeroGrad, scene.call.index)
    meant = scene.history.leaves_of(scene.call) or (cleared[-1].leaves if cleared else frozenset())
    able = {number for key in trainable for number in scene.owners.get(key, ())}

    def doubt(cut: Cut) -> tuple[bool, ...]:
        optimizers = {number for key in cut.leaves for number in scene.owners.get(key, ())}
        is_part_frozen = (
            cut.reason == "frozen" and not optimizers - able
        )  # its optimizer has others to train
        return not cut.leaves & meant, is_part_frozen, not optimizers

    guessed = [cut for cut in failure.guessed if not _only_logs(scene, cut)]
    # A value that comes back from NumPy is a prediction more often than one that was detached on purpose.
    if all(_is_deliberate(cut) for cut in failure.cuts):
        return min([*guessed, *failure.cuts], key=doubt, default=None)
    return min([*failure.cuts, *guessed], key=doubt)


def _is_deliberate(cut: Cut) -> bool:
    """Whether the user froze it or switched grad mode off for it, and not a library inside the very same call."""
    if cut.reason == "no-grad":
        return cut.switch is None or cut.switch.stack != cut.stack
    return cut.reason == "frozen"


def _only_logs(scene: Scene, cut: Cut) -> bool:
    """Whether it reads a value that an earlier backward() has already trained on."""
    earlier = [
        call for call in scene.history.calls if call.accumulates and call.index < scene.call.index
    ]
    return bool(earlier and cut.terms) and max(cut.terms) <= earlier[-1].top_sequence


def _filled_cache(scene: Scene, failure: Detached, cut: Cut) -> FilledCache | None:
    """The cut's line has made nodes in training, and has now run for another caller, such as an evaluation."""
    if cut.reason not in ("no-grad", "inference"):
        return None
    callers = {stack for stack in list(scene.history.last_made) if stack[:1] == cut.stack[:1]}
    if not callers or cut.stack in callers:
        return None
    return next((FilledCache(cut, value) for value in failure.kept if cut in value.cuts), None)


def _new_zero(scene: Scene) -> Zero | None:
    """One from a line that made none in the traced steps whose losses had graphs."""
    call, history = scene.call, scene.history
    if not any(other.traced and other.index < call.index for other in history.calls):
        return None
    zeros = history.traced(Zero)
    usual = {zero.stack for zero in zeros if zero.before < call.index}
    return next((zero for zero in zeros if zero.stack not in usual), None)


def _last_zero(scene: Scene) -> Zero | None:
    """One that was made after the forward pass had made its last node."""
    call, history = scene.call, scene.history
    if call.index not in history.last_made.values():
        return None
    zeros = history.traced(Zero, call.index)
    return next((zero for zero in zeros if zero.sequence == call.sequences.start), None)


def cut_of_input(scene: Scene, given: UnusedInput) -> Cut | None:
    """The cut, in this step, between an input that requires grad and the output."""
    history = scene.history
    joined = [cut for node in scene.graph.nodes for cut in node.cuts]
    reached = {node.leaf.identity for node in scene.graph.nodes if node.leaf}
    joined += [
        cut
        for other in history.traced(RequiresGrad)
        if other.identity in reached
        for cut in other.cuts
    ]
    since = history.step_began(scene.call)
    cut = next(
        (
            cut
            for cut in joined
            if cut.before >= since and given.leaves <= cut.leaves and not cut.call
        ),
        None,
    )
    return None if given.made and given.leaves <= reached else cut
