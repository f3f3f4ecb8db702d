"""gradsan.explain(), path() and shared()."""

from dataclasses import dataclass

import torch

from gradsan._torch import nodes
from gradsan.engine import arguments, graph_nodes
from gradsan.engine.graph_nodes import GraphNode
from gradsan.model import plan
from gradsan.model.graph import VIEW_OPS, Graph, Node, State, saved_bytes
from gradsan.model.words import count, listing, size
from gradsan.report.pictures.sketch import variable_of


@dataclass(frozen=True, repr=False)
class Explanation:
    is_leaf: bool
    gets_grad: bool
    """Whether a backward pass through it fills its .grad."""
    sentences: tuple[str, ...]

    def __repr__(self) -> str:
        return "\n".join(self.sentences)


def explain(tensor: torch.Tensor) -> Explanation:
    """Says whether a tensor is a leaf and why, whether its .grad gets filled, and what its graph holds or has lost."""
    arguments.tensor(tensor, "the argument of explain()")
    with nodes.unobserved():
        heap = graph_nodes.callers_heap()
        name = next(
            (f"`{heap.holder(link)}`" for link in heap.tensors if link.value is tensor),
            "This tensor",
        )
        if tensor.grad_fn is None:
            gets_grad = tensor.requires_grad and not _is_cut_view(tensor)
            return Explanation(True, gets_grad, _about_leaf(tensor, name))
        graph = graph_nodes.look([tensor]).graph
    root = graph.root_nodes[0]
    sources = listing((f"`{v}`" for node in graph.inputs_of(root) if (v := variable_of(node))), 2)
    made = f"{root.op}{f' at {root.site}' if root.site else ''} computed it from"
    sentences = [
        f"{name} is not a leaf: {made} a tensor that requires grad{f' ({sources})' if sources else ''}."
    ]
    if root.op in VIEW_OPS | {"ToCopy", "Clone"}:
        sentences.append(
            "Indexing, reshaping, casting and moving are ops like any other: each gives a new tensor with a grad_fn."
        )
    if tensor.retains_grad:
        sentences.append(
            "Its .grad is filled all the same, because retain_grad() was called on it."
        )
    else:
        sentences.append(
            "Gradient passes through it, but its .grad stays None unless you call retain_grad() on it first."
        )
    return Explanation(False, tensor.retains_grad, (*sentences, *_about_graph(graph)))


def _is_cut_view(tensor: torch.Tensor) -> bool:
    """A view made under no_grad says that it requires grad, and passes none on."""
    return nodes.base_of(tensor) is not tensor and nodes.base_of(tensor).requires_grad


def _about_leaf(tensor: torch.Tensor, name: str) -> tuple[str, ...]:
    if _is_cut_view(tensor):
        return (
            f"{name} is a leaf: it is a view made under no_grad, so no graph leads from it to its base.",
            "Its .grad stays None.",
        )
    if tensor.requires_grad:
        state = (
            "it is None so far"
            if tensor.grad is None
            else "it already holds a gradient, which the next one is added to"
        )
        return (
            f"{name} is a leaf: it requires grad, and no recorded op computed it.",
            f"A backward pass through anything computed from it fills its .grad; {state}.",
        )
    if not (tensor.is_floating_point() or tensor.is_complex()):
        reason = f"Its type, {tensor.dtype}, cannot have gradients."
    elif tensor.is_inference():
        reason = "It was made under inference_mode."
    elif isinstance(tensor, torch.nn.Parameter):
        reason = "It is a frozen parameter."
    else:
        reason = (
            "Nothing that it came from required grad, or it was detached or made under no_grad."
        )
    return (
        f"{name} is a leaf, as is every tensor that does not require grad: it has no graph.",
        reason,
        "Its .grad is not filled.",
    )


def _about_graph(graph: Graph) -> list[str]:
    leaves = [node for node in graph.nodes if node.leaf]
    names = listing(f"`{name}`" for node in leaves if (name := variable_of(node)))
    reach = count(len(leaves), "leaf", "leaves") + (f" ({names})" if names else "")
    sentences = [
        f"Its graph has {count(len(graph.nodes) - len(leaves), 'op')} and reaches {reach}."
    ]
    result = plan.plan_pass(graph)
    if freed := sum(node.has(State.FREED) for node in graph.nodes):
        sentences.append(f"{freed:,} of them lost the tensors that they saved.")
    if result.blocked:
        sentences.append(
            f"backward() through it fails at {GraphNode(result.blocked)}: {graph_nodes.why_blocked(result.blocked)}."
        )
    elif result.frees:
        holders = count(len(result.frees), "op")
        sentences.append(
            f"It holds {size(saved_bytes(graph.nodes))} saved by {holders}, parameters apart; backward() frees that."
        )
    elif not freed:
        sentences.append(
            "None of them saved a tensor, so any number of backward passes can go through it."
        )
    return sentences


class Path(list[GraphNode]):
    """From the output's node down to the tensor's."""

    def __repr__(self) -> str:
        return "\n".join(
            [
                f"Gradient gets there by {count(len(self), 'node')}:",
                *graph_nodes.abridged(self, "  {}".format),
            ]
        )


def path(output: torch.Tensor, tensor: torch.Tensor) -> Path | None:
    """A shortest way by which gradient gets from the output to the tensor; None if there is none."""
    arguments.tensor(output, "output")
    arguments.tensor(tensor, "tensor")
    taken = graph_nodes.look([output])
    goals = taken.find([tensor])
    if not goals:
        return None

    def delivers(
        node: Node,
    ) -> bool:  # an op with several outputs may be in the graph through another of them
        edges = taken.live[node.index].next_functions
        return any(
            i == goals[0].index and slot == tensor.output_nr
            for i, (_, slot) in zip(node.inputs, edges, strict=True)
        )

    if goals == taken.graph.root_nodes and output.output_nr == tensor.output_nr:
        return Path([GraphNode(goals[0])])
    route = taken.graph.route(taken.graph.root_nodes, delivers)
    return None if route is None else Path(map(GraphNode, [*route, goals[0]]))


@dataclass(frozen=True, repr=False)
class Sharing:
    """True if the graphs have an op in common."""

    nodes: list[GraphNode]
    """The ops in both graphs."""
    leaves: list[torch.Tensor]
    breaks: bool | None
    """Whether backward() on one makes it fail on the other; None if that cannot be known."""
    sentences: tuple[str, ...]

    def __bool__(self) -> bool:
        return bool(self.nodes)

    def __repr__(self) -> str:
        return "\n".join(self.sentences)


def shared(a: torch.Tensor, b: torch.Tensor) -> Sharing:
    """What the graphs of two tensors have in common, and whether backward() on one breaks the other."""
    taken = graph_nodes.look(
        [
            *arguments.tensors(arguments.tensor(a, "a"), "a"),
            *arguments.tensors(arguments.tensor(b, "b"), "b"),
        ]
    )
    graph = taken.graph
    second = set(graph.below(graph.root_nodes[1:]))
    common = [node for node in graph.below(graph.root_nodes[:1]) if node in second]
    ops, leaves = [node for node in common if not node.leaf], [node for node in common if node.leaf]
    verdicts = {
        node: plan.fails_once_freed(
            node, is_custom=isinstance(taken.live[node.index], nodes.CustomNode)
        )
        for node in ops
    }
    fragile = [node for node, verdict in verdicts.items() if verdict]
    breaks = True if fragile else None if None in verdicts.values() else False

    sentences = [
        f"The two graphs share {count(len(ops), 'op') if ops else 'no op'} and {count(len(leaves), 'leaf', 'leaves')}."
    ]
    if ops:
        inner = set(ops)
        entries = [
            n for n in ops if n.index in graph.roots or not inner.issuperset(graph.consumers_of(n))
        ]
        sentences.append(f"They meet at {listing(map(str, map(GraphNode, entries)))}.")
    if fragile:
        already = any(node.has(State.FREED) for node in fragile)
        sentences.append(
            f"backward() on one breaks the other: it frees what {listing(map(str, map(GraphNode, fragile)))} saved."
            + (" That has happened already." if already else "")
        )
    elif breaks is None:
        sentences.append(
            "Whether backward() on one breaks the other depends on whether a custom backward reads its saves."
        )
    else:
        reason = "the shared ops need no saved tensor" if ops else "a leaf has nothing to free"
        sentences.append(
            f"backward() on one leaves the other working{f': {reason}' if common else ''}."
        )
    return Sharing(
        [GraphNode(node) for node in ops],
        [taken.variable(node) for node in leaves],
        breaks,
        tuple(sentences),
    )
