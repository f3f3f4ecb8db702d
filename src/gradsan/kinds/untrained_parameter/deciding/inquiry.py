"""Follows each leaf that does not train, asks for the steps that could show why, and judges it when it has waited."""

from collections.abc import Iterator
from dataclasses import dataclass

from gradsan.kinds.common import losses
from gradsan.kinds.interface import Context
from gradsan.kinds.untrained_parameter.deciding import idle, unreached
from gradsan.kinds.untrained_parameter.deciding.census import Census, Fault
from gradsan.model.events import Call, ParameterMade, RequiresGrad
from gradsan.model.leaves import LeafState
from gradsan.model.site import Stack

FIRST_STEPS, ENOUGH_STEPS = 3, 12
"""What is plain after the first steps is held as a suspicion, for a run that ends early. It is judged again later."""
REMADE_STEPS = 3
_LAST_CHANCE = 3 * ENOUGH_STEPS
"""A leaf that only some steps use is looked for until it has waited this long."""
_MOST_LEAVES = 10_000


@dataclass
class Case:
    """One leaf, from the step in which it was first seen or stopped training."""

    since: int
    followed_from: int | None = None
    """The step in which a trace of it was asked for, if no call reaches it."""
    patience: int | None = FIRST_STEPS
    """How many steps it must have waited to be judged next; None once it is closed."""


class Inquiry:
    def __init__(self) -> None:
        self.flags: dict[int, RequiresGrad] = {}
        self._cases: dict[int, Case] = {}
        self._asked_about: set[int] = set()
        self._joins: dict[tuple[Stack, Stack], unreached.Join] = {}
        self._cut_into_loss: set[int] = set()
        self._remade: dict[Stack, dict[int, int]] = {}
        """For each line, a parameter of each step in which it has made one."""
        self._followed: frozenset[int] = frozenset()
        self._awaited: dict[int, int] = {}

    def note_flag(self, event: RequiresGrad) -> None:
        if len(self.flags) > _MOST_LEAVES:
            self.flags.clear()
        self.flags[event.identity] = event

    def note_parameter(self, made: ParameterMade) -> None:
        """A dead tensor may have had its id."""
        self._asked_about.discard(made.identity)
        self._cut_into_loss.discard(made.identity)
        self.flags.pop(made.identity, None)

    def note_call(self, call: Call, seen: Context) -> None:
        if (
            not call.accumulates
        ):  # what grad() is asked about is a coordinate, or is updated by hand
            self._asked_about |= call.inputs
            return
        self._cut_into_loss.update(
            *(cut.leaves for cut in call.cuts if cut.reason in ("detach", "no-grad"))
        )
        flags = filter(None, map(self.flags.get, call.leaves or ()))
        for cut in {
            *call.cuts,
            *(cut for flag in flags if flag.before == call.index for cut in flag.cuts),
        }:
            if cut.reason not in ("gradient", "frozen") and not cut.leaves.isdisjoint(
                self._followed
            ):
                graph = seen.scene(named=False).graph
                nodes = [node for node in graph.nodes if cut in node.cuts]
                feeds_a_layer = not nodes or losses.feeds_a_layer(graph, nodes)
                self._joins[cut.stack, call.stack] = unreached.Join(cut, call.stack, feeds_a_layer)

    def remade(
        self, call: Call, leaves: dict[int, LeafState], seen: Context
    ) -> Iterator[ParameterMade]:
        history = seen.history
        strays = [leaf for leaf in leaves.values() if leaf.is_parameter and not leaf.optimizers]
        for made in filter(None, (history.parameters.get(leaf.identity) for leaf in strays)):
            if (
                made.step < max(call.step - 1, 1)
                or made.is_copy
                or made.identity in self._asked_about
            ):
                continue
            steps = self._remade.setdefault(made.stack, {})
            if len(steps) >= REMADE_STEPS or made.step in steps:
                continue
            if (
                steps and made.step > max(steps) + ENOUGH_STEPS
            ):  # the line makes a new model for each run of training
                steps.clear()
            steps[made.step] = made.identity
            seen.walk_in(call.step + 1)
            is_updated_by_hand = history.ledger.last("inspected", steps.values())
            flag = self.flags.get(made.identity)
            is_rewrapped = (
                flag and flag.cuts and any(case.followed_from for case in self._cases.values())
            )
            if (
                len(steps) == REMADE_STEPS
                and history.stepping
                and not (is_updated_by_hand or is_rewrapped)
            ):
                yield made

    def due(self, call: Call, leaves: dict[int, LeafState], seen: Context) -> list[LeafState]:
        """The leaves that have waited long enough to be judged after this call."""
        waiting = self._waiting(leaves, seen)
        self._follow(
            call, [leaf for leaf in waiting if leaf.optimizers and leaf.has_gradient is False], seen
        )
        found = []
        for leaf in waiting:
            step = self._due_step(leaf, seen)
            if step is None:
                continue
            if call.step >= step and self._can_be_judged(leaf, call, leaves, seen):
                found.append(leaf)
            elif leaf.since < call.step < step + _LAST_CHANCE and not (
                leaf.optimizers and leaf.has_gradient
            ):
                seen.walk_in(max(step, call.step + 1))
        self._await_strays(call, leaves, waiting, seen)
        return found

    def _await_strays(
        self, call: Call, leaves: dict[int, LeafState], waiting: list[LeafState], seen: Context
    ) -> None:
        """A parameter in no optimizer can be looked at only in a step that uses it, and some steps may not."""
        for key in leaves:
            self._awaited.pop(key, None)
        for leaf in waiting:
            made = seen.history.parameters.get(leaf.identity)
            if (
                made
                and made.step < max(call.step - 1, 1)
                and leaf.has_gradient
                and not leaf.optimizers
            ):
                self._awaited[leaf.identity] = leaf.since + _LAST_CHANCE
        self._awaited = {key: until for key, until in self._awaited.items() if call.step < until}
        if not self._awaited.keys() <= leaves.keys():
            seen.walk_in(call.step + 1)

    def judge(
        self, due: list[LeafState], leaves: dict[int, LeafState], seen: Context
    ) -> tuple[list[Fault], Census]:
        history = seen.history
        for leaf in due:
            case = self._cases[leaf.identity]
            case.patience = ENOUGH_STEPS if case.patience == FIRST_STEPS else None
        starved = {key for key, leaf in leaves.items() if self._is_starved(leaf, seen)}
        census = Census(leaves, history, {}, starved, self.flags)
        still = [leaf for leaf in due if leaf.has_gradient]
        missed = [leaf for leaf in due if not leaf.has_gradient]
        if not still and not unreached.were_seen_to_run(
            {leaf.identity for leaf in missed}, history
        ):
            return [], census  # so an expert that is idle costs no search of the heap
        census.places = seen.places(set(leaves))
        graph = seen.scene(named=False).graph
        found = [
            idle.judge(group, census, graph, self._cut_into_loss) for group in census.groups(still)
        ]
        if not (census.has_orphans and any(found)):
            found += [
                unreached.judge(group, census, [*self._joins.values()])
                for group in census.groups(missed)
            ]
        return list(filter(None, found)), census

    def is_closed(self, leaf: LeafState) -> bool:
        return self._cases[leaf.identity].patience is None

    def _waiting(self, leaves: dict[int, LeafState], seen: Context) -> list[LeafState]:
        if len(self._cases) > _MOST_LEAVES + len(leaves):
            self._cases = {key: case for key, case in self._cases.items() if key in leaves}
            self._asked_about &= leaves.keys()
        waiting = []
        for key, leaf in leaves.items():
            if (
                leaf.changed
                or not leaf.requires_grad
                or key in self._asked_about
                or key in seen.history.explained
            ):
                continue
            if key not in self._cases or self._cases[key].since != leaf.since:
                self._cases[key] = Case(leaf.since)
            if self._cases[key].patience:
                waiting.append(leaf)
        return waiting

    def _follow(self, call: Call, missed: list[LeafState], seen: Context) -> None:
        recent = set()
        has_new = False
        for leaf in missed:
            case = self._cases[leaf.identity]
            if case.followed_from is None:
                case.followed_from, has_new = call.step, True
            if call.step <= case.followed_from + 1:
                recent.add(leaf.identity)
        if has_new or not recent:
            self._followed = frozenset(leaf.identity for leaf in missed)
            seen.follow(frozenset(recent))

    def _due_step(self, leaf: LeafState, seen: Context) -> int | None:
        case = self._cases[leaf.identity]
        patience = case.patience or 0
        if leaf.changed is None:
            return None
        if leaf.has_gradient and leaf.first_step:
            return max(leaf.first_step + max(patience - 2, 2), patience)
        if case.followed_from is None:
            return None
        built = [
            one.step for number, one in seen.history.optimizers.items() if number in leaf.optimizers
        ]
        return max(
            case.followed_from + 2, max(built, default=0) + patience, leaf.since - 1 + patience
        )

    def _is_starved(self, leaf: LeafState, seen: Context) -> bool:
        """Whether its optimizer goes on stepping, with no gradient for it."""
        is_unfed = leaf.changed is False and leaf.has_gradient is False and bool(leaf.optimizers)
        return is_unfed and not leaf.optimizers.isdisjoint(seen.history.stepped_since(leaf.since))

    def _can_be_judged(
        self, leaf: LeafState, call: Call, leaves: dict[int, LeafState], seen: Context
    ) -> bool:
        if not leaf.has_gradient:
            return self._is_starved(leaf, seen)
        if leaf.identity not in (call.leaves or ()):
            return False
        history = seen.history
        if history.updates and history.updates[-1].step >= (leaf.first_step or 0):
            return True
        if any(one.changed and not one.optimizers & history.stepping for one in leaves.values()):
            return True  # other leaves are trained by hand
        return leaf.is_parameter and leaf.identity in history.out_of_place_updates
