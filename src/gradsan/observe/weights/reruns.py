"""Once a node is seen to run twice, compares the leaves under it from call to call."""

from gradsan._torch import nodes, tensor_info
from gradsan._torch.nodes import ACCUMULATE_GRAD, LiveNode
from gradsan.model.events import Call
from gradsan.model.graph import VIEW_OPS, op_of
from gradsan.model.leaves import StaleNodes
from gradsan.observe.device import ANSWER_STEPS, Answer
from gradsan.observe.graph.backward import Backward
from gradsan.observe.graph.records import LAST_RUN
from gradsan.observe.schedule import Schedule
from gradsan.observe.weights.fingerprints import Fingerprint

_VALUES = "gradsan.values"
"""The key in a leaf's node for its fingerprints, by the calls that ran an old node above it."""
_REMEMBERED_CALLS = 8
_LAST_STEP_TO_HURRY = 12
"""Later in a run, a GPU's answer can wait for the next routine walk."""


class Reruns:
    def __init__(self, schedule: Schedule) -> None:
        self._schedule = schedule
        self._unanswered: list[Answer] = []
        self._may_wait = False
        """A GPU has answered that a leaf changed. A finding is now likely, and worth a wait."""

    def stale(self, backward: Backward) -> list[StaleNodes]:
        """Before the call runs."""
        if any(answer.value for answer in self._unanswered):
            self._may_wait = True
        self._unanswered = [answer for answer in self._unanswered if answer.value is None]
        stale = []
        for earlier, old_nodes in _nodes_that_run_again(backward).items():
            changed = []
            for leaf in _leaves_under(old_nodes, backward):
                if self._has_changed(leaf, earlier, backward.call):
                    changed.append(backward.numbers[leaf])
            if changed:
                old_numbers = [backward.numbers[node] for node in old_nodes]
                stale.append(StaleNodes(earlier, old_numbers, changed))
        return stale

    def _has_changed(self, leaf: LiveNode, earlier: Call, call: Call) -> bool:
        tensor = leaf.variable
        by_call: dict[int, Fingerprint] = leaf.metadata.setdefault(_VALUES, {})
        before = by_call.get(earlier.index)
        by_call[call.index] = Fingerprint(tensor)
        for index in list(by_call)[:-_REMEMBERED_CALLS]:
            del by_call[index]
        if before is None:
            return False
        was_written = before.version != tensor_info.version(tensor)
        answer = before.changed(tensor, wait=self._may_wait or was_written)
        if answer.value is None:
            if not self._unanswered and call.step < _LAST_STEP_TO_HURRY:
                self._schedule.walk_in(call.step + ANSWER_STEPS)
            self._unanswered.append(answer)
        return bool(answer.value)


def _nodes_that_run_again(backward: Backward) -> dict[Call, list[LiveNode]]:
    """By the call that ran them last. A view always has its base's values, so it is never stale."""
    node_types = set(map(type, backward.running)) - {ACCUMULATE_GRAD}
    computing = {kind for kind in node_types if op_of(kind.__name__) not in VIEW_OPS}
    by_call: dict[Call, list[LiveNode]] = {}
    for node in backward.running:
        if type(node) in computing and LAST_RUN in node.metadata:
            by_call.setdefault(node.metadata[LAST_RUN], []).append(node)
    return by_call


def _leaves_under(roots: list[LiveNode], backward: Backward) -> list[LiveNode]:
    is_whole_graph = set(backward.roots).issubset(roots)
    below = backward.numbers if is_whole_graph else nodes.walk(roots)
    return [node for node in below or () if type(node) is ACCUMULATE_GRAD]
