"""The words and edits for a cut: a place where a value is computed from leaves without a graph."""

import ast
from typing import NamedTuple

from gradsan.fix.edits import calls, contexts, intents, reconnect
from gradsan.model.events import Cut
from gradsan.model.finding import Event, Patch
from gradsan.model.site import innermost
from gradsan.source import files, naming, syntax
from gradsan.source.excerpts import event


class Wording(NamedTuple):
    effect: str
    remedy: str


_WORDING = {
    "number": Wording(
        "takes the numbers out and leaves the graph behind",
        "Keep it a tensor, and compute with torch ops.",
    ),
    "rebuild": Wording(
        "copies the numbers into a new tensor with no history",
        "Build it with torch.stack or torch.cat.",
    ),
    "rewrap": Wording(
        "makes a new leaf, at which gradient stops",
        "Use the tensor itself, without nn.Parameter around it.",
    ),
    "detach": Wording(
        "gives the same numbers without their graph", "Use the tensor itself in the loss."
    ),
    "discrete": Wording(
        "gives a result that has no derivative",
        "Take the loss on the scores themselves, or use a smooth stand-in such as softmax.",
    ),
    "sample": Wording(
        "draws a sample, which has no derivative",
        "Use rsample(), or train on the sample's log_prob().",
    ),
    "gradient": Wording("gives a gradient with no graph of its own", "Pass create_graph=True."),
    "no-grad": Wording(
        "runs with grad mode off, so no graph is recorded", "Compute it outside no_grad."
    ),
    "inference": Wording(
        "runs under inference_mode, which enable_grad does not undo",
        "Run it outside inference_mode. Lightning's Trainer takes inference_mode=False.",
    ),
    "checkpoint": Wording(
        "runs a reentrant checkpoint, which records no graph unless an input requires grad",
        "Pass use_reentrant=False, or make the checkpoint's input require grad.",
    ),
    "library": Wording(
        "runs under no_grad inside its library",
        "Score its result with an ordinary forward pass.",
    ),
    "gather": Wording(
        "gives copies with no graph, also of this rank's own part",
        "Gather with torch.distributed.nn.all_gather, which sends gradients back.",
    ),
    "frozen": Wording(
        "freezes what it is computed from",
        "Leave requires_grad on for what this loss is to train, or turn it on again first.",
    ),
}
_SPELLINGS = {
    "data": ".data",
    "requires_grad": "requires_grad=False",
    "__float__": "float()",
    "__int__": "int()",
    "tensor": "torch.tensor()",
    "Parameter": "nn.Parameter()",
    "grad()": "grad()",
    "backward()": ".grad",
}
_COMPARISONS = frozenset({"gt", "ge", "lt", "le", "eq", "ne"})
_GRAD_MODE_OFF = ("no-grad", "inference")


def sort_of(cut: Cut) -> str:
    """The cut's reason, told apart further by who switched grad mode off."""
    if cut.switch:
        library = cut.switch.library or ""
        if library.startswith("torch.distributions"):
            return "sample"
        if library == "torch.utils.checkpoint":
            return "checkpoint"
        if cut.switch.stack == cut.stack:  # one call both switched it off and computed
            return "library"
    if cut.op == "Parameter":
        return "rewrap"
    return cut.reason


def remedy(cut: Cut) -> str:
    return _WORDING[sort_of(cut)].remedy


def sentence(cut: Cut) -> str:
    return f"{spelled(cut)} {_WORDING[sort_of(cut)].effect}"


def reconnections(cut: Cut) -> list[Patch]:
    """The patches that let gradient pass the cut, best first."""
    sort = sort_of(cut)
    node = files.node_at(innermost(cut.stack))
    if sort in _GRAD_MODE_OFF:
        alternatives = [contexts.with_grad(cut.stack)]
        switched_by_user = cut.switch is not None and not cut.switch.library
        if sort == "inference" and not switched_by_user:
            alternatives.append(reconnect.trainer_without_inference_mode())
        return intents.patches(*alternatives)
    if sort == "checkpoint":
        return calls.non_reentrant([cut.stack])
    if sort == "gradient" and cut.call:
        return calls.create_graph(cut.call.stack if cut.call.accumulates else cut.stack)
    if sort == "sample":
        return intents.patches([reconnect.rsample(node)])
    if sort in ("number", "rebuild", "rewrap", "detach"):
        return intents.patches(*reconnect.without_cut(node))
    return []


def spelled(cut: Cut) -> str:
    """The cutting op as a user would write it, such as `.item()`."""
    if cut.reason in _GRAD_MODE_OFF:
        node = files.node_at(innermost(cut.stack))
        if isinstance(node, ast.Call):
            return f"{syntax.text(node.func)[-40:]}()"
        return "this line"
    if cut.op.strip("_") in _COMPARISONS:
        return "the comparison"
    if cut.reason == "gather":
        return f"{cut.op}()"
    if cut.op in _SPELLINGS:
        return _SPELLINGS[cut.op]
    if cut.op.isidentifier() and not cut.op.startswith("_"):
        return f".{cut.op}()"
    return "this line"


def names(cut: Cut) -> list[str]:
    """The variable that is cut, and the one that gets the result."""
    variables = []
    if cut.reason not in (*_GRAD_MODE_OFF, "gradient", "gather"):
        operand = _operand(files.node_at(innermost(cut.stack)))
        if isinstance(operand, ast.Name | ast.Attribute):
            variables.append(naming.spelling(operand))
    variables += naming.assigned_names(cut.stack, loosely=True)
    return list(dict.fromkeys(variables))


def _operand(node: ast.AST | None) -> ast.expr | None:
    """`x` in `x > 0`, `x.data`, `x.item()` and `float(x)`."""
    if isinstance(node, ast.Compare):
        return node.left
    if isinstance(node, ast.Attribute):
        return node.value
    if isinstance(node, ast.Call):
        if isinstance(node.func, ast.Attribute) and not naming.is_module(node.func.value):
            return node.func.value
        if node.args:
            return node.args[0]
    return None


def events(cut: Cut) -> list[Event]:
    story = []
    if cut.switch and cut.switch.stack != cut.stack and not cut.switch.library:
        story.append(event("grad off", innermost(cut.switch.stack)))
    label = "frozen" if cut.reason == "frozen" else "cut"
    story.append(event(label, innermost(cut.stack), point=True))
    return story
