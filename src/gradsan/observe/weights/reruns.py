"""Once a node is seen to run twice, compares the leaves under it from call to call."""

from gradsan._torch import nodes
from gradsan._torch.nodes import ACCUMULATE_GRAD, LiveNode
from gradsan.model.events import Call
from gradsan.model.graph import VIEW_OPS, op_of
from gradsan.model.leaves import StaleNodes
from gradsan.observe.device import Answer
from gradsan.observe.graph.backward import Backward
from gradsan.observe.graph.records import LAST_RUN
from gradsan.observe.sampler import Sampler
from gradsan.observe.weights.fingerprints import Fingerprint

_VALUES = "gradsan.values"
"""Metadata of a leaf's node: the leaf as it was in each of the last calls that ran an old node above it."""
_REMEMBERED_CALLS = 8
_ANSWER_STEPS = 3


class Reruns:
    def __init__(self, sampler: Sampler) -> None:
        self.sampler = sampler
        self._asked: list[Answer] = []
        self._is_likely = False
        """A GPU has answered that a leaf changed, so the next comparison may wait for it."""

    def stale(self, backward: Backward) -> list[StaleNodes]:
        """Before the call runs."""
        self._is_likely |= any(answer.value for answer in self._asked)
        self._asked = [answer for answer in self._asked if answer.value is None]
        again: dict[Call, list[LiveNode]] = {}
        kinds = {
            kind
            for kind in set(map(type, backward.running))
            if op_of(kind.__name__) not in VIEW_OPS
        }
        kinds.discard(ACCUMULATE_GRAD)
        for node in backward.running:
            if type(node) in kinds and (earlier := node.metadata.get(LAST_RUN)) is not None:
                again.setdefault(earlier, []).append(node)
        found, number = [], backward.numbers.__getitem__
        for earlier, old in again.items():
            below = backward.numbers if set(backward.roots).issubset(old) else nodes.walk(old) or ()
            leaves = [node for node in below if type(node) is ACCUMULATE_GRAD]
            if changed := [
                leaf for leaf in leaves if self._has_changed(leaf, earlier, backward.call)
            ]:
                found.append(
                    StaleNodes(earlier, list(map(number, old)), list(map(number, changed)))
                )
        return found

    def _has_changed(self, leaf: LiveNode, earlier: Call, call: Call) -> bool:
        values: dict[int, Fingerprint] = leaf.metadata.setdefault(_VALUES, {})
        was, tensor = values.get(earlier.index), leaf.variable
        values[call.index] = Fingerprint(tensor)
        for index in list(values)[:-_REMEMBERED_CALLS]:
            del values[index]
        if was is None:
            return False
        answer = was.changed(tensor, wait=self._is_likely or was.version != nodes.version(tensor))
        if answer.value is None:
            if (
                not self._asked and call.step < 4 * _ANSWER_STEPS
            ):  # later, the next routine walk is soon enough
                self.sampler.schedule.walk_in(call.step + _ANSWER_STEPS)
            self._asked.append(answer)
        return bool(answer.value)
