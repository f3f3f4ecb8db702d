"""What a reused value is called, and the story of its graph."""

import ast
from collections import Counter
from dataclasses import replace
from functools import cached_property

from gradsan.fix.edits.values import Value, as_containers
from gradsan.kinds.common.reuse.deciding import MOST_VALUES, Reuse
from gradsan.kinds.common.story import call_event, unseen_line
from gradsan.model.events import Call
from gradsan.model.finding import Finding
from gradsan.model.graph import Node
from gradsan.model.holder import Holder
from gradsan.model.site import Stack, innermost
from gradsan.model.words import listing
from gradsan.report.pictures import faults
from gradsan.report.pictures.overview import step_bands
from gradsan.source import naming, order, syntax
from gradsan.source.excerpts import event


class NamedReuse(Reuse):
    """A reuse as the reader of the source sees it: code below a step's backward call still belongs to that step.

    That moves the border between the old graph and the new, so whatever decides must be asked about `observed`.
    """

    def __init__(self, observed: Reuse) -> None:
        super().__init__(observed.scene, observed.earlier, observed.spent, observed.line)
        self.observed, self.across_steps = observed, observed.across_steps
        self._calls = {call.index: call for call in self.scene.history.calls}
        self._trailing: dict[tuple[Stack, int], bool] = {}

    def step_of(self, node: Node) -> int:
        step = super().step_of(node)
        previous = self._calls.get(node.born - 1)
        if previous is None or previous.step >= step:
            return step
        key = (node.stack, node.born)
        if key not in self._trailing:
            following = self._calls.get(node.born, self.scene.call)
            self._trailing[key] = order.trails(node.stack, previous.stack, following.stack)
        return previous.step if self._trailing[key] else step

    def users_for(self, call: Call) -> list[Stack]:
        """The lines that used the reused value for one of the two calls, or for the first may have."""
        graph, old = self.scene.graph, set(self.old_graph)
        later = [
            user.stack
            for node in self.frontier
            for user in graph.consumers_of(node)
            if user not in old
        ]
        if call is self.scene.call:
            return later
        since, own = min(node.born for node in self.frontier), {node.stack for node in graph.nodes}
        made = list(self.scene.history.last_made.items())
        return [stack for stack, born in made if since <= born <= call.index and stack not in own]

    @cached_property
    def _collected(self) -> Counter[str]:
        """How many of the crossings each collection holds."""
        held = (
            {whole.variable for h in node.holders if (whole := h.collection())}
            for node in self.frontier[:100]
        )
        return Counter(name for names in held for name in names)

    def values(self, *, carried: bool) -> list[Value]:
        """The variables through which the old graph is reused, best first, one for each crossing."""
        crossings = self.crossings[:MOST_VALUES] + self.crossings[MOST_VALUES:][-2:]
        ranked = [
            option for node, user in crossings for option in self._options(node, user, carried)[:1]
        ]
        popular = Counter(value.name for _, value in ranked)
        values: dict[str, Value] = {}
        for _, value in sorted(ranked, key=lambda option: (-option[0], -popular[option[1].name])):
            values.setdefault(value.name, value)
        if len(crossings) == 1 or popular.most_common(1) == [(next(iter(values), ""), 1)]:
            return [_with_key(value) for value in values.values()]
        return list(values.values())

    def aliases(self, *, carried: bool) -> list[str]:
        names = [value.name for value in self.values(carried=carried)]
        names += [value.name for _, value in self._options(*self.crossings[0], carried)]
        return list(dict.fromkeys(names))[:5]

    def _options(self, node: Node, user: Node | None, carried: bool) -> list[tuple[float, Value]]:
        used = user.stack if user else self.scene.call.stack
        read, targets = naming.read_at([used]), naming.assigned(node.stack)
        assigned = {syntax.identifier(target) for target in targets}
        holders = [
            _outermost(holder, assigned | read) for holder in (*node.holders, *node.earlier_holders)
        ]
        in_loss = self.was_run(node)
        again = sum(stack[:1] == node.stack[:1] for stack in list(self.scene.history.last_made)) > 1
        options = []
        fresh = naming.set_earlier_in_loop(used) if carried else set()
        for i, holder in enumerate(holders):
            name = holder.identifier
            alike = [other for other in holders if other.identifier == name]
            score = 4.0 * (name in read - fresh) + (i < len(node.holders)) - 0.1 * holder.depth
            score += (
                (2 * bool(holder.parts) + (name in assigned) + 1)
                if carried
                else 6 * (name in assigned)
            )
            # A loop's variable only visits what a collection keeps.
            score += 6 * (
                carried
                and (whole := holder.collection()) is not None
                and self._collected[whole.variable] > 2
            )
            value = Value(
                naming.as_written(holder, [node.stack, used]),
                name,
                node.stack,
                used,
                alike,
                in_loss,
                again,
            )
            options.append((score, value))
        for target in targets:
            name = syntax.identifier(target)
            score = 3.0 * (name in read - fresh) + (1 if carried or len(targets) > 1 else 5.5)
            alike = [holder for holder in holders if holder.identifier == name]
            options.append(
                (
                    score,
                    Value(naming.spelling(target), name, node.stack, used, alike, in_loss, again),
                )
            )
        counterparts = (
            [n for n in self.scene.graph.nodes if n.stack == node.stack and not self.is_old(n)]
            if carried
            else []
        )
        readers = {
            other.stack[:1] for new in counterparts for other in self.scene.graph.consumers_of(new)
        }
        read_fresh = naming.read_at(readers - {node.stack[:1]})
        for _, value in options:
            value.unread_while_fresh = bool(counterparts) and value.identifier not in read_fresh
        return sorted(options, key=lambda option: -option[0])

    def finding(
        self, kind: str, message: str, values: list[Value], names: list[str], verb: str = "freed"
    ) -> Finding:
        call = self.scene.call
        node, user = next(
            (pair for pair in self.crossings if values and pair[0].stack == values[0].made),
            self.crossings[0],
        )
        once = (
            kind in ("computed-once", "stale-graph")
            and self.step_of(node) == 1
            and not self.observed.is_remade
        )
        events = [
            event(
                "made",
                node.site,
                None if once or not node.stack else self.step_of(node),
                point=True,
            ),
            call_event(verb, self.scene, self.earlier),
            *(
                [event("reused", user.site, self.step_of(user))]
                if user and user.site != innermost(call.stack)
                else []
            ),
            call_event("failed" if verb == "freed" else "ran again", self.scene),
        ]
        if user and len(events) == 4 and user.born <= self.earlier.index:
            events[1], events[2] = events[2], events[1]
        finding = Finding(
            kind, message, "error", names, node.site, innermost(self.earlier.stack), events=events
        )
        unlike = {
            (one.step, one.born, id(one.stack)): one
            for one in self.scene.graph.nodes
            if not one.leaf
        }
        bands = step_bands(
            {self.step_of(one) for one in unlike.values()} | {self.earlier.step, call.step}
        )
        if self.earlier.step == call.step:
            bands = {}

        def band(one: Node) -> str:
            if one.leaf or not bands:
                return ""
            return "made once" if once and self.is_old(one) else bands[self.step_of(one)]

        name = names[0] if names else ""
        reused = faults.Reused(
            name, node, user, self.earlier, self.spent, is_stale=kind == "stale-graph"
        )
        finding.picture = faults.reuse(self.scene, reused, band, bands)
        if len(values) > 1:
            finding.notes.append(
                f"The same goes for {listing(f'`{value.name}`' for value in values[1:])}."
            )
        if not node.stack:
            finding.notes.append(unseen_line(node))
        if self.scene.search_gave_up and not names:
            finding.notes.append(
                "The search for the variable that holds it gave up: the heap is too large."
            )
        return finding


def _outermost(holder: Holder, spelled: set[str]) -> Holder:
    """`buffer` for `buffer[3].value`, unless the code itself speaks of `.value`."""
    last = holder.parts[holder.depth - 1] if holder.depth else None
    if last and last.container == "library" and last.label not in spelled:
        inner = holder.depth - 1
        holder = replace(holder, parts=holder.parts[:inner] + as_containers(holder.parts[inner:]))
    whole = holder.collection()
    if (
        whole
        and whole.identifier != holder.identifier
        and (holder.identifier not in spelled or whole.identifier in spelled)
    ):
        return replace(holder, parts=whole.parts + as_containers(holder.parts[len(whole.parts) :]))
    return holder


def _with_key(value: Value) -> Value:
    """`memory["centre"]` for `memory`, where the code spells it so."""
    key = value.layout[0].label if value.layout and value.layout[0].access == "key" else None
    for node in syntax.nodes_at(value.made) + syntax.nodes_at(value.used):
        for part in ast.walk(syntax.header(syntax.statement(node))):
            if (
                isinstance(part, ast.Subscript)
                and syntax.identifier(part) == value.identifier
                and ast.unparse(part.slice) == key
            ):
                return replace(value, name=syntax.text(part))
    return value
