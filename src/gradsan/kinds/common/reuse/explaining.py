"""The part of a finding that all kinds about a reused graph share: names, events and picture."""

from gradsan.fix.edits.values import Value
from gradsan.kinds.common.reuse.deciding import Crossing, Reuse
from gradsan.kinds.common.reuse.variables import VariableRanking
from gradsan.kinds.common.story import call_event, unseen_line
from gradsan.model.events import Call
from gradsan.model.finding import Event, Finding
from gradsan.model.graph import Node
from gradsan.model.picture import Picture
from gradsan.model.site import Stack, innermost
from gradsan.model.words import listing
from gradsan.report.pictures import faults
from gradsan.report.pictures.overview import step_bands
from gradsan.source import order
from gradsan.source.excerpts import event


class NamedReuse(Reuse):
    """A reuse as a reader of the source sees it.

    The recorder counts code below a step's backward call as part of the next step, and a reader
    does not. That moves the border between the old graph and the new, so this class is only for
    wording a finding. Decisions must be made on `observed`.
    """

    def __init__(self, observed: Reuse) -> None:
        super().__init__(observed.scene, observed.earlier, observed.spent, observed.line)
        self.observed = observed
        self.across_steps = observed.across_steps
        self._calls = {call.index: call for call in self.scene.history.calls}
        self._is_below_call: dict[tuple[Stack, int], bool] = {}

    def step_of(self, node: Node) -> int:
        step = super().step_of(node)
        previous = self._calls.get(node.born - 1)
        if previous is None or previous.step >= step:
            return step
        key = (node.stack, node.born)
        if key not in self._is_below_call:
            following = self._calls.get(node.born, self.scene.call)
            self._is_below_call[key] = order.trails(node.stack, previous.stack, following.stack)
        return previous.step if self._is_below_call[key] else step

    def users_for(self, call: Call) -> list[Stack]:
        """The lines that used the reused value in the loss of one of the two calls.

        The graph of the earlier call is gone, so for it these are all the lines that may have.
        """
        graph = self.scene.graph
        lines = []
        if call is self.scene.call:
            old = set(self.old_graph)
            for node in self.frontier:
                lines += [user.stack for user in graph.consumers_of(node) if user not in old]
            return lines
        value_made = min(node.born for node in self.frontier)
        in_this_graph = {node.stack for node in graph.nodes}
        for stack, last_ran in list(self.scene.history.last_made.items()):
            if value_made <= last_ran <= call.index and stack not in in_this_graph:
                lines.append(stack)
        return lines

    def values(self, *, carried: bool) -> list[Value]:
        return VariableRanking(self, carried=carried).values()

    def aliases(self, *, carried: bool) -> list[str]:
        return VariableRanking(self, carried=carried).names()

    def finding(
        self, kind: str, message: str, values: list[Value], names: list[str], verb: str = "freed"
    ) -> Finding:
        """`verb` says what the earlier call did to the graph."""
        crossing = self._crossing_of(values)
        node = crossing.node
        is_made_once = kind in ("computed-once", "stale-graph") and self._is_made_once(node)
        finding = Finding(kind, message, "error", names, node.site, innermost(self.earlier.stack))
        finding.events = self._events(crossing, verb, is_made_once)
        name = names[0] if names else ""
        reused = faults.Reused(
            name, node, crossing.user, self.earlier, self.spent, is_stale=kind == "stale-graph"
        )
        finding.picture = self._picture(reused, is_made_once)
        if len(values) > 1:
            others = listing(f"`{value.name}`" for value in values[1:])
            finding.notes.append(f"The same goes for {others}.")
        if not node.stack:
            finding.notes.append(unseen_line(node))
        if self.scene.search_gave_up and not names:
            finding.notes.append(
                "The search for the variable that holds it gave up: the heap is too large."
            )
        return finding

    def _crossing_of(self, values: list[Value]) -> Crossing:
        for crossing in self.crossings:
            if values and crossing.node.stack == values[0].made:
                return crossing
        return self.crossings[0]

    def _is_made_once(self, node: Node) -> bool:
        return self.step_of(node) == 1 and not self.observed.is_remade

    def _events(self, crossing: Crossing, verb: str, is_made_once: bool) -> list[Event]:
        node, user = crossing
        made_in = self.step_of(node) if node.stack and not is_made_once else None
        made = event("made", node.site, made_in, point=True)
        first_call = call_event(verb, self.scene, self.earlier)
        second_call = call_event("failed" if verb == "freed" else "ran again", self.scene)
        if user is None or user.site == innermost(self.scene.call.stack):
            return [made, first_call, second_call]
        reused = event("reused", user.site, self.step_of(user))
        if user.born <= self.earlier.index:
            return [made, reused, first_call, second_call]
        return [made, first_call, reused, second_call]

    def _picture(self, reused: faults.Reused, is_made_once: bool) -> Picture:
        bands = {}
        if self.earlier.step != self.scene.call.step:
            bands = step_bands(self._steps_in_graph() | {self.earlier.step, self.scene.call.step})

        def band_of(node: Node) -> str:
            if node.leaf or not bands:
                return ""
            if is_made_once and self.is_old(node):
                return "made once"
            return bands[self.step_of(node)]

        return faults.reuse(self.scene, reused, band_of, bands)

    def _steps_in_graph(self) -> set[int]:
        # The graph may be huge, and nodes that agree in these three are in the same step.
        samples = {}
        for node in self.scene.graph.nodes:
            if not node.leaf:
                samples[node.step, node.born, id(node.stack)] = node
        return set(map(self.step_of, samples.values()))
