"""Tells apart the three causes of "Trying to backward through the graph a second time"."""

from collections.abc import Iterable
from typing import ClassVar

from gradsan.kinds.common import unwatched
from gradsan.kinds.common.reuse import Reuse
from gradsan.kinds.interface import Context, Detector, Verdict
from gradsan.model import plan
from gradsan.model.events import Call
from gradsan.model.failures import FreedGraph
from gradsan.model.finding import Finding
from gradsan.model.graph import LINEAR_OPS, VIEW_OPS, Node, State
from gradsan.model.scene import Scene
from gradsan.source import order


class SecondBackward(Detector):
    """Each of the three kinds reports the error if it is the cause."""

    needs: ClassVar[tuple[type, ...]] = (FreedGraph,)

    def finding(self, reuse: Reuse) -> Finding:
        raise NotImplementedError

    def on_error(self, failure: FreedGraph, seen: Context) -> Iterable[Verdict]:
        scene = seen.scene()
        if "reuse" not in scene.shared:
            scene.shared["reuse"] = find_reuse(scene)
        if (reuse := scene.shared["reuse"]) is None:
            guess = unwatched.second_backward(scene)
            return [guess] * (guess.kind == self.kind)
        return [self.finding(reuse)] if cause(reuse) == self.kind else []


def find_reuse(scene: Scene) -> Reuse | None:
    """The failed call has itself freed the nodes that it got through, so only older ones count."""
    freers: dict[Node, Call] = {}
    before = scene.call.freed_before
    for node in plan.order(scene.graph, scene.inputs, accumulates=scene.call.accumulates):
        if not node.saves or (before is not None and node.sequence not in before):
            continue
        if node.has(State.FREED) and node.reads_saves is not False and (freer := _freer(scene, node)):
            freers[node] = freer
    if not freers:
        return None
    certain = [node for node in freers if node.ran_in is freers[node]]
    spent = certain or list(freers)
    return Reuse(scene, freers[spent[0]], spent)


def _freer(scene: Scene, node: Node) -> Call | None:
    if node.ran_in is not None and not node.ran_in.retains:
        return node.ran_in
    history = scene.history
    usual = history.freers.get(node.site) if node.site else None
    able = [
        call
        for call in _calls_since(scene, node.born)
        if call is not scene.call
        and call.leaves is None
        and not call.retains
        and (node.sequence <= call.top_sequence or call.thread != scene.call.thread)
    ]
    if not able and usual and history.calls and node.born < history.calls[0].index:
        return Call(node.born, node.step or 0, usual)  # too long ago to be remembered
    return next((call for call in able if call.stack == usual), next(iter(able), None))


def _calls_since(scene: Scene, born: int) -> list[Call]:
    calls = scene.history.calls
    if not calls or born < calls[0].index > 0:
        return []
    first = max(born - calls[0].index, 0)
    return [calls[i] for i in range(first, min(first + 32, len(calls)))]


def cause(reuse: Reuse) -> str:
    call, earlier = reuse.scene.call, reuse.earlier
    if not reuse.across_steps:
        return "shared-graph"
    if call.cell is not None and call.cell != earlier.cell and not order.loops_of(call.stack):
        return "carried-state" if reuse.is_remade and not reuse.root_is_spent else "shared-graph"
    if earlier.stack == call.stack and (_goes_through_layers(reuse) or trains_peers(reuse)):
        return "shared-graph"
    if reuse.is_remade and not reuse.root_is_spent and not order.left_its_loop(earlier.stack, call.stack):
        return "carried-state"
    if not reuse.updated and earlier.stack == call.stack and _is_one_step(reuse):
        return "shared-graph"
    return "computed-once"


def _goes_through_layers(reuse: Reuse) -> bool:
    """A loop over layers, each with a loss, looks like one over time, but uses other weights in each round."""
    graph, old = reuse.scene.graph, set(reuse.old_graph)
    if reuse.updated or not order.loops_of(reuse.scene.call.stack):
        return False
    made = {node.stack for node in reuse.frontier}
    again = [node for node in graph.nodes if node.stack in made and node not in old and not node.leaf]
    weights = {leaf.identity for leaf in graph.leaves(again, lambda node: node not in old) if leaf.is_parameter}
    return bool(weights) and not weights & {leaf.identity for leaf in reuse.sources}


def _is_one_step(reuse: Reuse) -> bool:
    """Whether a loop of backward calls with no update between them serves one step: rows of a Jacobian, or heads."""
    graph, frontier = reuse.scene.graph, set(reuse.frontier)
    new = [node for node in graph.below(graph.root_nodes, lambda n: n not in frontier) if node not in frontier]
    if not reuse.scene.call.accumulates or all(node.op in VIEW_OPS | LINEAR_OPS | {"Index", "Mul"} for node in new):
        return True
    return bool(reuse.scene.owners) and _is_made_in_outer_loop(reuse)


def _is_made_in_outer_loop(reuse: Reuse) -> bool:
    loops, around = order.loops_of(reuse.scene.call.stack), order.loops_of(reuse.frontier[0].stack)
    return bool(loops) and loops[0] not in around and any(loop in around for loop in loops[1:])


def trains_peers(reuse: Reuse) -> bool:
    """Whether each round of the call's loop steps only some of the optimizers that have a part in the shared value."""
    owners = {number for leaf in reuse.sources for number in leaf.optimizers}
    return bool(reuse.stepped) and reuse.stepped < owners and _is_made_in_outer_loop(reuse)
