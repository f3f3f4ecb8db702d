"""Once a node is seen to run twice, compares the leaves under it from call to call."""

import weakref

import torch

from gradsan._torch import nodes
from gradsan._torch.nodes import ACCUMULATE_GRAD, LiveNode
from gradsan.model.graph import VIEW_OPS, op_of
from gradsan.model.history import Call
from gradsan.rules import stale_graph
from gradsan.rules.reuse import Reuse
from gradsan.watching.answers import Answer
from gradsan.watching.leaves import Fingerprint
from gradsan.watching.snapshot import RAN
from gradsan.watching.visit import Check, Visit

_REMEMBERED_CALLS = 8


class StaleGraph(Check):
    def prepare(self) -> None:
        self.watched: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()
        self.values: dict[int, dict[int, Fingerprint]] = {}
        """By call, the watched leaves as they were when it ran."""
        self.reported: set[object] = set()
        self.asked: list[Answer] = []
        self.is_likely = False
        """A GPU has answered that a leaf changed, so the next look may wait for it."""

    def every_call(self, visit: Visit) -> None:
        if self.asked:
            self.asked = [answer for answer in self.asked if answer.value is not False]
            if any(answer.value for answer in self.asked):
                self.asked, self.is_likely = [], True
                self.session.schedule.look_closely(visit.call.step)

    def _has_changed(self, was: Fingerprint) -> bool:
        answer = was.changed(wait=self.is_likely or was.was_written())
        if (value := answer.value) is None:
            self.asked.append(answer)
        return bool(value)

    def before(self, visit: Visit) -> None:
        if (visit.call.library or "").startswith("torch.") or visit.call.stack in self.reported:
            return
        again: dict[int, tuple[Call, list[LiveNode]]] = {}
        for node in visit.running:
            earlier = node.metadata.get(RAN) if type(node) is not ACCUMULATE_GRAD else None
            if earlier is not None and op_of(node.name()) not in VIEW_OPS:
                again.setdefault(earlier.index, (earlier, []))[1].append(node)
        for earlier, old in again.values():
            before = self.values.get(earlier.index, {})
            leaves = [node for node in nodes.walk(old) or () if type(node) is ACCUMULATE_GRAD]
            self.watched.update({id(node.variable): node.variable for node in leaves})
            changed = [node for node in leaves if (was := before.get(id(node.variable))) and self._has_changed(was)]
            if changed and self._report(visit, earlier, old, changed):
                return

    def _report(self, visit: Visit, earlier: Call, old: list[LiveNode], changed: list[LiveNode]) -> bool:
        scene, taken = visit.scene()
        if scene.plan().fails:  # the error that is about to come explains it better
            return False
        affected = set(scene.graph.above(taken.node(live) for live in changed))
        reuse = Reuse(scene, earlier, [node for live in old if (node := taken.node(live)) in affected])
        self.reported.add(visit.call.stack)
        # A state that is carried on may turn out to be a leak, which says more.
        self.report(stale_graph.finding(reuse), visit.call, provisional=stale_graph.is_carried(reuse))
        return True

    def after(self, visit: Visit) -> None:
        if self.watched and not self.reported:
            self.values[visit.call.index] = {key: Fingerprint(leaf) for key, leaf in list(self.watched.items())}
            for index in list(self.values)[:-_REMEMBERED_CALLS]:
                del self.values[index]
