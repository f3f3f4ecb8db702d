"""Taking away what an edit has made pointless, such as `out = out` or an empty block."""

import ast
from dataclasses import replace

from gradsan.model.intent import Intent, Quote, fill
from gradsan.source import effects, syntax
from gradsan.source.files import SourceFile


def tidied(intents: list[Intent], source: SourceFile) -> list[Intent]:
    """All the intents must be for this file."""
    intents = [_without_self_assignment(intent, source) for intent in intents]
    while block := _emptied_block(intents, source):
        inside = []
        outside = []
        for intent in intents:
            if syntax.start(block) < intent.span[:2] < syntax.end(block):
                inside.append(intent)
            else:
                outside.append(intent)
        intents = [*outside, replace(inside[0], span=syntax.extent(block))]
    return intents


def _nodes(intent: Intent, source: SourceFile) -> list[ast.expr | ast.stmt]:
    ending = source.ending_at(*intent.span[2:])
    return [node for node in ending if syntax.extent(node) == intent.span]


def _without_self_assignment(intent: Intent, source: SourceFile) -> Intent:
    if intent.action != "replace":
        return intent

    def spelled(part: Quote | str) -> str:
        if isinstance(part, str) or part.changes:
            return "?"
        return source.text[source.offset(*part.span[:2]) : source.offset(*part.span[2:])]

    for node in _nodes(intent, source):
        match syntax.parent(node):
            case ast.Assign(targets=[target], value=value) as statement if value is node:
                if syntax.text(target) == fill(intent.code, spelled):
                    return replace(intent, action="remove", span=syntax.extent(statement), code="")
    return intent


def _emptied_block(intents: list[Intent], source: SourceFile) -> ast.stmt | None:
    removed = {intent.span for intent in intents if intent.action == "remove"}
    removed -= {intent.span for intent in intents if intent.action != "remove"}
    for intent in intents:
        if intent.span not in removed:
            continue
        for node in _nodes(intent, source):
            around = syntax.parent(node)
            if not (isinstance(around, ast.stmt) and _is_idle_without_its_body(around)):
                continue
            if all(syntax.extent(item) in removed for item in syntax.body_of(around)):
                return around
    return None


def _is_idle_without_its_body(block: ast.stmt) -> bool:
    match block:
        case ast.If(test=header, orelse=[]) if not syntax.is_elif(block):
            pass
        case ast.For(iter=header, orelse=[]):
            pass
        case ast.With(items=[ast.withitem(context_expr=header, optional_vars=None)]):
            pass
        case _:
            return False
    return not any(map(effects.may_have_effect, ast.walk(header)))
