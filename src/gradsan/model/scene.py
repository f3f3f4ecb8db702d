"""A backward call and its graph, as detectors see them."""

from dataclasses import dataclass, field
from typing import Any

from gradsan.model.events import Call
from gradsan.model.graph import Graph, Node
from gradsan.model.history import History
from gradsan.model.plan import Pass, plan_pass


@dataclass(slots=True)
class Scene:
    """One backward call, with its graph and what came before it."""

    graph: Graph
    call: Call
    history: History = field(default_factory=History)
    inputs: list[Node] | None = None
    """The nodes whose gradients were asked for; None for all leaves."""
    owners: dict[int, frozenset[int]] = field(default_factory=dict)
    """The optimizers of each parameter, by its identity."""
    search_gave_up: bool = False
    attached: set[str] = field(default_factory=set)
    """The identifiers of the variables that hold a graph, if the heap was searched."""
    shared: dict[str, Any] = field(default_factory=dict)
    """What several kinds work out from it, so that they do so once."""
    leaf_names: dict[int, str] = field(default_factory=dict)
    """What a picture calls the leaves, by identity, where the graph's nodes have no holders."""

    def plan(self) -> Pass:
        return plan_pass(
            self.graph,
            self.inputs,
            accumulates=self.call.accumulates,
            retain_graph=self.call.retains,
        )
