"""The words, picture and edit for a gradient that has no graph."""

import ast

from gradsan.fix.edits import calls
from gradsan.kinds.common import parameters
from gradsan.kinds.common.story import call_event
from gradsan.kinds.constant_gradient.deciding import GradientUse
from gradsan.kinds.interface import Context
from gradsan.model.events import Call
from gradsan.model.finding import Finding, Fix
from gradsan.model.site import innermost
from gradsan.model.words import quoted
from gradsan.report.pictures import gaps
from gradsan.source import files, naming, syntax
from gradsan.source.excerpts import event


def finding(use: GradientUse, seen: Context) -> Finding:
    scene = seen.scene(named=False)
    producer = use.producer
    read = files.node_at(innermost(use.cut.stack)) if producer.accumulates else None
    names = naming.assigned_names(use.cut.stack, loosely=not read)
    if read:
        names.append(syntax.text(read))
    subject = quoted(names, "a gradient")
    if use.starved:
        layers = parameters.layer_names(use.starved, seen.places(set(use.starved)))
        weights = parameters.phrase(layers, use.starved)
        message = f"{subject} has no graph, and is the only way from the loss to {weights}"
        why = "Their optimizer steps, and has no gradient to apply."
    else:
        message = f"{subject} is part of the loss, but has no graph and so trains nothing"
        why = "It shows in the loss, and moves no weight."
    origin = innermost(producer.stack)
    trigger = innermost(scene.call.stack)
    result = Finding("constant-gradient", message, "warning", names, origin, trigger)
    result.events = [
        event("taken", origin, producer.step, point=True),
        event("added", use.join.site, scene.call.step),
        call_event("ignored", scene),
    ]
    result.why = f"Without create_graph=True a gradient is plain numbers. {why}"
    result.fixes = [_create_graph(producer, read)]
    name = names[0] if names else "the gradient"
    result.picture = gaps.constant(parameters.with_names(scene, seen), producer, name, use.join)
    result.avoid = "retain_graph=True: it keeps the old graph, and gives the gradient none."
    return result


def _create_graph(producer: Call, read: ast.AST | None) -> Fix:
    patches = []
    if producer.accumulates:
        summary = (
            "Take the gradient with torch.autograd.grad(..., create_graph=True) instead of reading"
            " .grad."
        )
        if isinstance(read, ast.Attribute):
            patches = calls.gradient_as_value(producer.stack, read)
    else:
        summary = "Take the gradient with create_graph=True."
        patches = calls.create_graph(producer.stack)
    effect = (
        "The term then trains the weights, so results will change. It costs a second-order backward"
        " pass."
    )
    return Fix("create-graph", summary, effect, patches, changes="gradients")
