"""The words, picture and edits for a read of .grad that gives None."""

from gradsan.fix.edits import intents, leaves
from gradsan.fix.edits.intents import Edits
from gradsan.kinds.non_leaf_grad.deciding import Purpose
from gradsan.model.finding import Finding, Fix
from gradsan.model.graph import Graph
from gradsan.model.intent import new_call
from gradsan.model.site import Site, Stack, innermost
from gradsan.model.words import quoted
from gradsan.report.pictures import gaps
from gradsan.source import files, naming, syntax
from gradsan.source.excerpts import event


def finding(read: Site, graph: Graph | None, purpose: Purpose) -> Finding:
    made = graph.root_nodes[0].stack if graph else ()
    names = naming.assigned_names(made)
    spelled = naming.attribute_owner(files.node_at(read))
    if spelled and syntax.text(spelled) not in names:
        names.append(syntax.text(spelled))
    name = quoted(names, "this tensor")
    origin = made[0] if made else read
    message = f"{name} is not a leaf, so its .grad is None"
    result = Finding("non-leaf-grad", message, "warning", names, origin, read)
    if graph:
        result.picture = gaps.non_leaf(graph, read)
        if made:
            remark = f"by {graph.root_nodes[0].op}"
            result.events.append(event("made", origin, remark=remark, point=True))
    result.events.append(event("read", read))
    result.why = "backward() fills .grad only for leaves, and the result of an op is not one."
    result.fixes = [_make_leaf(name, made, purpose), _retain_grad(name, made)]
    if purpose == "inspected":
        result.fixes.reverse()
    return result


def _retain_grad(name: str, made: Stack) -> Fix:
    expression = files.node_at(innermost(made))
    targets = naming.assigned(made[:1])
    edit = None
    if expression and targets:
        line = f"{syntax.text(targets[0])}.{new_call('retain_grad')}()"
        edit = intents.insert_after(syntax.statement(expression), line)
    summary = f"To look at its gradient, call retain_grad() on {name} before backward()."
    patches = intents.patches([edit])
    return Fix("retain-grad", summary, "No other gradient changes.", patches, changes="nothing")


def _make_leaf(name: str, made: Stack, purpose: Purpose) -> Fix:
    expression = files.node_at(innermost(made))
    edits: Edits
    if purpose == "updated":
        summary = (
            f"Update {name} in place, inside `with torch.no_grad():`, so that it stays a leaf."
        )
        edits = leaves.update_in_place(expression, clear=True)
    else:
        summary = (
            f"To train {name}, make it a leaf: do the op first and call requires_grad_() last."
        )
        edits = [leaves.flag_last(expression)]
    effect = "Gradient then stops at it, and fills its .grad."
    return Fix("make-leaf", summary, effect, intents.patches(edits), changes="gradients")
