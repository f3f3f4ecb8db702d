"""Which variable to name for a reused value. Several may hold it, so the candidates are scored."""

import ast
from collections import Counter
from dataclasses import replace
from typing import NamedTuple

from gradsan.fix.edits.values import Value, as_containers
from gradsan.kinds.common.reuse.deciding import MOST_VALUES, Crossing, Reuse
from gradsan.kinds.common.story import MOST_NAMES
from gradsan.model.graph import Node
from gradsan.model.holder import Holder
from gradsan.model.site import Stack
from gradsan.model.words import quoted
from gradsan.source import naming, syntax


class Candidate(NamedTuple):
    score: float
    value: Value


class VariableRanking:
    """With `carried`, it looks for a state that is handed from one step to the next.

    Without, it looks for the variable that the value was first assigned to.
    """

    def __init__(self, reuse: Reuse, *, carried: bool) -> None:
        self._reuse = reuse
        self._carried = carried
        self._items_in = _items_per_collection(reuse.frontier)

    def values(self) -> list[Value]:
        """The variables through which the old graph is reused, best first, one per crossing."""
        crossings = self._reuse.crossings
        youngest_and_oldest = crossings[:MOST_VALUES] + crossings[MOST_VALUES:][-2:]
        winners: list[Candidate] = []
        for crossing in youngest_and_oldest:
            winners += self._candidates(crossing)[:1]
        wins = Counter(winner.value.name for winner in winners)
        winners.sort(key=lambda winner: (-winner.score, -wins[winner.value.name]))
        by_name: dict[str, Value] = {}
        for winner in winners:
            by_name.setdefault(winner.value.name, winner.value)
        values = list(by_name.values())
        # A key in the name is right only if a single item of the collection is reused.
        if values and wins.most_common(1) == [(values[0].name, 1)]:
            return [_with_key(value) for value in values]
        return values

    def names(self) -> list[str]:
        """The names of `values()`, and then other names for the youngest reused value."""
        names = [value.name for value in self.values()]
        for candidate in self._candidates(self._reuse.crossings[0]):
            names.append(candidate.value.name)
        return list(dict.fromkeys(names))[:MOST_NAMES]

    def _candidates(self, crossing: Crossing) -> list[Candidate]:
        """The variables that hold the crossing's value, or that it was assigned to, best first."""
        node, user = crossing
        used = user.stack if user else self._reuse.scene.call.stack
        read = naming.read_at([used])
        targets = naming.assigned(node.stack)
        assigned = {syntax.identifier(target) for target in targets}
        holders = [_outermost(h, assigned | read) for h in (*node.holders, *node.earlier_holders)]
        if self._carried:  # what the loop sets before it reads it is not carried
            read = read - naming.set_earlier_in_loop(used)

        in_own_loss = self._reuse.was_run(node)
        made_repeatedly = self._has_several_callers(node.stack)

        def value(name: str, identifier: str) -> Value:
            alike = [holder for holder in holders if holder.identifier == identifier]
            return Value(name, identifier, node.stack, used, alike, in_own_loss, made_repeatedly)

        candidates = []
        for position, holder in enumerate(holders):
            score = self._holder_score(
                holder, read, assigned, is_current=position < len(node.holders)
            )
            name = naming.as_written(holder, [node.stack, used])
            candidates.append(Candidate(score, value(name, holder.identifier)))
        for target in targets:
            identifier = syntax.identifier(target)
            score = 1.0 if self._carried or len(targets) > 1 else 5.5
            if identifier in read:
                score += 3
            candidates.append(Candidate(score, value(naming.spelling(target), identifier)))
        if self._carried:
            self._mark_unread_while_fresh(node, candidates)
        return sorted(candidates, key=lambda candidate: -candidate.score)

    def _holder_score(
        self, holder: Holder, read: set[str], assigned: set[str], *, is_current: bool
    ) -> float:
        """`read` and `assigned` are the names on the lines that use and make the value."""
        score = 0.0
        if holder.identifier in read:
            score += 4
        if is_current:
            score += 1
        score -= 0.1 * holder.depth  # of equals, the shortest name wins
        if not self._carried:
            return score + 6 if holder.identifier in assigned else score
        bonus = 3 if holder.parts else 1  # a state is often kept in an attribute or a container
        if holder.identifier in assigned:
            bonus += 1
        score += bonus
        # A collection beats the loop variable that only visits its items.
        collection = holder.collection()
        if collection and self._items_in[collection.variable] > 2:
            score += 6
        return score

    def _has_several_callers(self, stack: Stack) -> bool:
        makers = list(self._reuse.scene.history.last_made)
        return sum(other[:1] == stack[:1] for other in makers) > 1

    def _mark_unread_while_fresh(self, node: Node, candidates: list[Candidate]) -> None:
        """Marks the variables that this step has given a new value, and has not read since."""
        remade = self._reuse.new_nodes_of(node.stack)
        if not remade:
            return
        readers: set[Stack] = set()
        for new_node in remade:
            readers.update(u.stack[:1] for u in self._reuse.scene.graph.consumers_of(new_node))
        read = naming.read_at(readers - {node.stack[:1]})
        for candidate in candidates:
            candidate.value.unread_while_fresh = candidate.value.identifier not in read


def quoted_name(values: list[Value], otherwise: str) -> str:
    return quoted([value.name for value in values], otherwise)


def _items_per_collection(nodes: list[Node]) -> Counter[str]:
    items: Counter[str] = Counter()
    for node in nodes:
        collections = [holder.collection() for holder in node.holders]
        items.update({collection.variable for collection in collections if collection})
    return items


def _outermost(holder: Holder, spelled: set[str]) -> Holder:
    """`buffer` for `buffer[3].value`, unless the code itself speaks of `.value`."""
    if holder.depth:
        last = holder.parts[holder.depth - 1]
        if last.container == "library" and last.label not in spelled:
            holder = _ending_variable_at(holder, holder.depth - 1)
    collection = holder.collection()
    if collection is None or collection.identifier == holder.identifier:
        return holder
    if holder.identifier in spelled and collection.identifier not in spelled:
        return holder
    return _ending_variable_at(holder, len(collection.parts))


def _ending_variable_at(holder: Holder, depth: int) -> Holder:
    """The same path, in which the parts from `depth` on are no longer part of the variable."""
    return replace(holder, parts=holder.parts[:depth] + as_containers(holder.parts[depth:]))


def _with_key(value: Value) -> Value:
    """`memory["centre"]` for `memory`, where the code spells it so."""
    if not value.layout or value.layout[0].access != "key":
        return value
    key = value.layout[0].label
    for node in syntax.nodes_at(value.made) + syntax.nodes_at(value.used):
        for part in ast.walk(syntax.header(syntax.statement(node))):
            if not isinstance(part, ast.Subscript):
                continue
            if syntax.identifier(part) == value.identifier and ast.unparse(part.slice) == key:
                return replace(value, name=syntax.text(part))
    return value
