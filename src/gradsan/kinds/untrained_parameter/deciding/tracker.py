"""Follows each leaf that does not train, asks for the steps that show why, and then judges it."""

from collections.abc import Iterator
from dataclasses import dataclass

from gradsan.kinds.common import losses
from gradsan.kinds.interface import Context
from gradsan.kinds.untrained_parameter.deciding import idle, unreached
from gradsan.kinds.untrained_parameter.deciding.inventory import Fault, Inventory
from gradsan.model import tables
from gradsan.model.events import Call, Cut, ParameterMade, RequiresGrad
from gradsan.model.history import History
from gradsan.model.leaves import LeafState
from gradsan.model.site import Stack

FIRST_STEPS = 3
"""A leaf is first judged after so many steps, so that a run which ends early has a result."""
_ENOUGH_STEPS = 12
"""It is judged again, and for good, after so many."""
_LAST_CHANCE = 3 * _ENOUGH_STEPS
"""A leaf that only some steps use is looked for until it has waited this long."""
_REMADE_STEPS = 3

Leaves = dict[int, LeafState]


@dataclass
class Wait:
    """How long one leaf has gone without training."""

    since: int
    """The step in which it was first seen, or stopped training."""
    followed_from: int | None = None
    """The step in which a trace of it was asked for, if no call reaches it."""
    patience: int = FIRST_STEPS
    """How many steps it must have waited to be judged next. 0 once it is judged for good."""


class LeafTracker:
    def __init__(self) -> None:
        self.flags: dict[int, RequiresGrad] = {}
        """The last time that each leaf's requires_grad was set."""
        self._waits: dict[int, Wait] = {}
        self._grad_inputs: set[int] = set()
        """The leaves given to grad(). They are coordinates, or are updated by hand."""
        self._followed: frozenset[int] = frozenset()
        """The leaves of optimizers that get no gradient."""
        self._cuts_in_losses: dict[tuple[Stack, Stack], unreached.CutInLoss] = {}
        """The cuts of those leaves, by the line of the cut and that of the backward call."""
        self._detached_into_loss: set[int] = set()
        self._made_by_line: dict[Stack, dict[int, int]] = {}
        """For each line, one parameter from each step in which it has made any."""
        self._awaited_until: dict[int, int] = {}

    def note_flag(self, event: RequiresGrad) -> None:
        tables.bound_by_tensor(self.flags)
        self.flags[event.identity] = event

    def note_parameter(self, made: ParameterMade) -> None:
        """Forgets any dead tensor that had the same id as the new parameter."""
        self._grad_inputs.discard(made.identity)
        self._detached_into_loss.discard(made.identity)
        self.flags.pop(made.identity, None)

    def note_grad_call(self, call: Call) -> None:
        self._grad_inputs |= call.inputs

    def note_cuts(self, call: Call, seen: Context) -> None:
        for cut in call.cuts:
            if cut.reason in ("detach", "no-grad"):
                self._detached_into_loss |= cut.leaves
        for cut in self._cuts_in_loss_of(call):
            if cut.reason in ("gradient", "frozen") or cut.leaves.isdisjoint(self._followed):
                continue
            graph = seen.scene(named=False).graph
            joins = [node for node in graph.nodes if cut in node.cuts]
            feeds_a_layer = not joins or losses.feeds_a_layer(graph, joins)
            used = unreached.CutInLoss(cut, call.stack, feeds_a_layer)
            self._cuts_in_losses[cut.stack, call.stack] = used

    def _cuts_in_loss_of(self, call: Call) -> set[Cut]:
        """The cuts whose results the loss took as constants, or as new leaves of this step."""
        cuts = set(call.cuts)
        for leaf in self.flags.keys() & (call.leaves or ()):
            if self.flags[leaf].before == call.index:
                cuts.update(self.flags[leaf].cuts)
        return cuts

    def remade(self, call: Call, leaves: Leaves, seen: Context) -> Iterator[ParameterMade]:
        """The parameters whose line has now made a new one in several steps."""
        for made in self._fresh_parameters(call, leaves, seen.history):
            steps = self._made_by_line.setdefault(made.stack, {})
            if len(steps) >= _REMADE_STEPS:
                continue
            if steps and made.step > max(steps) + _ENOUGH_STEPS:
                steps.clear()  # the line makes a new model for each run of training
            steps[made.step] = made.identity
            seen.walk_in(call.step + 1)
            if len(steps) < _REMADE_STEPS or not seen.history.stepping:
                continue
            is_updated_by_hand = seen.history.ledger.last("inspected", steps.values())
            if not is_updated_by_hand and not self._wraps_a_cut(made):
                yield made

    def _fresh_parameters(
        self, call: Call, leaves: Leaves, history: History
    ) -> Iterator[ParameterMade]:
        """The parameters in no optimizer that were initialised for this step."""
        for leaf in leaves.values():
            if leaf.optimizers or not leaf.is_parameter or leaf.identity in self._grad_inputs:
                continue
            made = history.parameters.get(leaf.identity)
            if made and _is_made_in_step(made, call) and not made.is_copy:
                yield made

    def _wraps_a_cut(self, made: ParameterMade) -> bool:
        """`nn.Parameter(result)` is reported as a cut, for the leaves that it starves."""
        flag = self.flags.get(made.identity)
        if flag is None or not flag.cuts:
            return False
        return any(wait.followed_from for wait in self._waits.values())

    def due(self, call: Call, leaves: Leaves, seen: Context) -> list[LeafState]:
        """The leaves that have waited long enough to be judged after this call."""
        waiting = self._waiting(leaves, seen.history)
        self._follow_unreached(call, waiting, seen)
        due = []
        for leaf in waiting:
            step = self._due_step(leaf, seen.history)
            if step is None:
                continue
            if call.step >= step and _can_be_judged(leaf, leaves, seen.history):
                due.append(leaf)
            elif leaf.since < call.step < step + _LAST_CHANCE:
                seen.walk_in(max(step, call.step + 1))
        self._await_absent(call, leaves, waiting, seen)
        return due

    def _waiting(self, leaves: Leaves, history: History) -> list[LeafState]:
        if len(self._waits) > tables.MOST_TENSORS + len(leaves):
            self._waits = {leaf: wait for leaf, wait in self._waits.items() if leaf in leaves}
            self._grad_inputs &= leaves.keys()
        waiting = []
        for identity, leaf in leaves.items():
            if leaf.changed or not leaf.requires_grad:
                continue
            if identity in self._grad_inputs or identity in history.explained:
                continue
            wait = self._waits.get(identity)
            if wait is None or wait.since != leaf.since:
                wait = self._waits[identity] = Wait(leaf.since)
            if wait.patience:
                waiting.append(leaf)
        return waiting

    def _follow_unreached(self, call: Call, waiting: list[LeafState], seen: Context) -> None:
        """Asks for two traced steps for each leaf of an optimizer that gets no gradient."""
        missed = set()
        recent = set()
        has_new = False
        for leaf in waiting:
            if not leaf.optimizers or leaf.has_gradient is not False:
                continue
            missed.add(leaf.identity)
            wait = self._waits[leaf.identity]
            if wait.followed_from is None:
                wait.followed_from = call.step
                has_new = True
            if call.step <= wait.followed_from + 1:
                recent.add(leaf.identity)
        if has_new or not recent:
            self._followed = frozenset(missed)
            seen.follow(frozenset(recent))

    def _due_step(self, leaf: LeafState, history: History) -> int | None:
        wait = self._waits[leaf.identity]
        if leaf.changed is None:
            return None
        if leaf.has_gradient and leaf.first_step:
            return max(leaf.first_step + max(wait.patience - 2, FIRST_STEPS - 1), wait.patience)
        if wait.followed_from is None:
            return None
        began = leaf.since - 1
        for optimizer in leaf.optimizers & history.optimizers.keys():
            began = max(began, history.optimizers[optimizer].step)
        return max(wait.followed_from + 2, max(began, 0) + wait.patience)

    def _await_absent(
        self, call: Call, leaves: Leaves, waiting: list[LeafState], seen: Context
    ) -> None:
        """Has steps walked until one uses each waiting parameter that is in no optimizer.

        Only then can such a parameter be looked at, and some steps may not use it.
        """
        for identity, until in list(self._awaited_until.items()):
            if identity in leaves or call.step >= until:
                del self._awaited_until[identity]
        if self._awaited_until:
            seen.walk_in(call.step + 1)
        for leaf in waiting:
            if leaf.optimizers:
                continue
            made = seen.history.parameters.get(leaf.identity)
            if made and not _is_made_in_step(made, call):
                self._awaited_until[leaf.identity] = leaf.since + _LAST_CHANCE

    def judge(
        self, due: list[LeafState], leaves: Leaves, seen: Context
    ) -> tuple[list[Fault], Inventory]:
        history = seen.history
        reached = []
        missed = []
        for leaf in due:
            wait = self._waits[leaf.identity]
            wait.patience = _ENOUGH_STEPS if wait.patience == FIRST_STEPS else 0
            if leaf.has_gradient:
                reached.append(leaf)
            else:
                missed.append(leaf)
        starved = {identity for identity, leaf in leaves.items() if _is_starved(leaf, history)}
        inventory = Inventory(leaves, history, unreached=starved, flags=self.flags)
        missed_ids = {leaf.identity for leaf in missed}
        if not reached and not unreached.were_seen_to_run(missed_ids, history):
            return [], inventory  # so that an expert which is never picked costs no heap search

        inventory.places = seen.places(set(leaves))
        graph = seen.scene(named=False).graph
        faults = []
        for group in inventory.groups(reached):
            faults.append(idle.judge(group, inventory, graph, self._detached_into_loss))
        # The old weights of a replaced layer are unreached too, but that is the same fault.
        if not (inventory.has_orphans and any(faults)):
            cuts = list(self._cuts_in_losses.values())
            for group in inventory.groups(missed):
                faults.append(unreached.judge(group, inventory, cuts))
        return [fault for fault in faults if fault], inventory

    def is_judged_for_good(self, leaf: LeafState) -> bool:
        return not self._waits[leaf.identity].patience


def _is_made_in_step(made: ParameterMade, call: Call) -> bool:
    """Whether it was made since the call of the step before. What precedes step 1 is set-up."""
    return made.step >= max(call.step - 1, 1)


def _is_starved(leaf: LeafState, history: History) -> bool:
    """Whether the leaf's optimizer goes on stepping, with no gradient for it."""
    if leaf.changed is not False or leaf.has_gradient is not False:
        return False
    return not leaf.optimizers.isdisjoint(history.stepped_since(leaf.since))


def _can_be_judged(leaf: LeafState, leaves: Leaves, history: History) -> bool:
    """Whether the program has made updates that should have moved this leaf."""
    if not leaf.has_gradient:
        return _is_starved(leaf, history)
    if history.updates and history.updates[-1].step >= (leaf.first_step or 0):
        return True
    for other in leaves.values():
        if other.changed and other.optimizers.isdisjoint(history.stepping):
            return True  # other leaves are trained by hand
    return leaf.is_parameter and leaf.identity in history.out_of_place_updates
