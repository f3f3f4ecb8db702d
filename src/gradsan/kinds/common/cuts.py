"""The words for a cut: what it does, what to do about it, and the variables at its line."""

import ast

from gradsan.fix.edits import calls, contexts, intents, reconnect
from gradsan.model.events import Cut
from gradsan.model.finding import Event, Patch
from gradsan.model.site import innermost
from gradsan.source import files, naming, syntax
from gradsan.source.excerpts import event

_WORDS = {
    "number": (
        "takes the numbers out and leaves the graph behind",
        "Keep it a tensor, and compute with torch ops.",
    ),
    "rebuild": (
        "copies the numbers into a new tensor with no history",
        "Build it with torch.stack or torch.cat.",
    ),
    "rewrap": (
        "makes a new leaf, at which gradient stops",
        "Use the tensor itself, without nn.Parameter around it.",
    ),
    "detach": ("gives the same numbers without their graph", "Use the tensor itself in the loss."),
    "discrete": (
        "gives a result that has no derivative",
        "Take the loss on the scores themselves, or use a smooth stand-in such as softmax.",
    ),
    "sample": (
        "draws a sample, which has no derivative",
        "Use rsample(), or train on the sample's log_prob().",
    ),
    "gradient": ("gives a gradient with no graph of its own", "Pass create_graph=True."),
    "no-grad": ("runs with grad mode off, so no graph is recorded", "Compute it outside no_grad."),
    "inference": (
        "runs under inference_mode, which enable_grad does not undo",
        "Run it outside inference_mode. Lightning's Trainer takes inference_mode=False.",
    ),
    "checkpoint": (
        "runs a reentrant checkpoint, which records no graph unless an input requires grad",
        "Pass use_reentrant=False, or make the checkpoint's input require grad.",
    ),
    "library": (
        "runs under no_grad inside its library",
        "Score its result with an ordinary forward pass.",
    ),
    "gather": (
        "gives copies with no graph, also of this rank's own part",
        "Gather with torch.distributed.nn.all_gather, which sends gradients back.",
    ),
    "frozen": (
        "freezes what it is computed from",
        "Leave requires_grad on for what this loss is to train, or turn it on again first.",
    ),
}
_COMPARISONS = frozenset({"gt", "ge", "lt", "le", "eq", "ne"})


def sort_of(cut: Cut) -> str:
    """Its reason, told apart further by who switched grad mode off."""
    library = cut.switch and cut.switch.library
    if cut.switch and library:
        if library.startswith("torch.distributions"):
            return "sample"
        if library == "torch.utils.checkpoint":
            return "checkpoint"
    if cut.switch and cut.switch.stack == cut.stack:  # one call both switched it off and computed
        return "library"
    return "rewrap" if cut.op == "Parameter" else cut.reason


def remedy(cut: Cut) -> str:
    return _WORDS[sort_of(cut)][1]


def reconnections(cut: Cut) -> list[Patch]:
    sort, node = sort_of(cut), files.node_at(innermost(cut.stack))
    if sort in ("no-grad", "inference"):
        by_library = sort == "inference" and not (cut.switch and not cut.switch.library)
        return intents.patches(
            contexts.with_grad(cut.stack), reconnect.trainer_without_inference_mode() * by_library
        )
    if sort == "checkpoint":
        return calls.non_reentrant([cut.stack])
    if sort == "gradient":
        if cut.call is None:
            return []
        return calls.create_graph(cut.call.stack if cut.call.accumulates else cut.stack)
    if sort == "sample":
        return intents.patches([reconnect.rsample(node)])
    return (
        intents.patches(*reconnect.without_cut(node))
        if sort in ("number", "rebuild", "rewrap", "detach")
        else []
    )


def sentence(cut: Cut) -> str:
    return f"{spelled(cut)} {_WORDS[sort_of(cut)][0]}"


def spelled(cut: Cut) -> str:
    node = files.node_at(innermost(cut.stack))
    if cut.reason in ("no-grad", "inference"):
        return f"{syntax.text(node.func)[-40:]}()" if isinstance(node, ast.Call) else "this line"
    if cut.op.strip("_") in _COMPARISONS:
        return "the comparison"
    known = {
        "data": ".data",
        "requires_grad": "requires_grad=False",
        "__float__": "float()",
        "__int__": "int()",
    }
    known |= {
        "tensor": "torch.tensor()",
        "Parameter": "nn.Parameter()",
        "grad()": "grad()",
        "backward()": ".grad",
    }
    if cut.reason == "gather":
        return f"{cut.op}()"
    return known.get(
        cut.op, f".{cut.op}()" if cut.op.isidentifier() and cut.op[0] != "_" else "this line"
    )


def names(cut: Cut) -> list[str]:
    """The variable that is cut, and the one that gets the result."""
    node = files.node_at(innermost(cut.stack))
    operand = (
        _operand(node)
        if node and cut.reason not in ("no-grad", "inference", "gradient", "gather")
        else None
    )
    own = [naming.spelling(operand)] if isinstance(operand, ast.Name | ast.Attribute) else []
    return list(dict.fromkeys(own + naming.assigned_names(cut.stack, loosely=True)))


def _operand(node: ast.AST) -> ast.expr | None:
    if isinstance(node, ast.Compare):
        return node.left
    if isinstance(node, ast.Call):
        if isinstance(node.func, ast.Attribute) and not naming.is_module(node.func.value):
            return node.func.value
        return node.args[0] if node.args else None
    return node.value if isinstance(node, ast.Attribute) else None


def events(cut: Cut) -> list[Event]:
    switch = (
        cut.switch
        if cut.switch and cut.switch.stack != cut.stack and not cut.switch.library
        else None
    )
    label = "frozen" if cut.reason == "frozen" else "cut"
    return [
        *([event("grad off", innermost(switch.stack))] if switch else []),
        event(label, innermost(cut.stack), point=True),
    ]
