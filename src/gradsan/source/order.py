"""How two places of a running program lie in its loops."""

import ast

from gradsan.model.site import Stack, divergence
from gradsan.source import syntax
from gradsan.source.files import node_at


def meeting(a: Stack, b: Stack) -> tuple[ast.expr | ast.stmt, ast.expr | ast.stmt] | None:
    """The code at which each stack stands in the last frame that they share."""
    if (parting := divergence(a, b)) is None:
        return None
    first, second = node_at(a[parting[0]]), node_at(b[parting[1]])
    if isinstance(first, ast.For) or isinstance(
        second, ast.For
    ):  # it is asking a generator for the next item
        first, second = (
            node.iter if isinstance(node, ast.For) else node for node in (first, second)
        )
    return (first, second) if first and second else None


def loops_of(stack: Stack) -> list[ast.AST]:
    """All loops around a place, through its callers, innermost first."""
    return [loop for node in syntax.nodes_at(stack) for loop in syntax.loops(node)]


def shared_loops(a: Stack, b: Stack) -> list[ast.AST]:
    common = 0
    while common < min(len(a), len(b)) and a[-1 - common] == b[-1 - common]:
        common += 1
    met = meeting(a, b)
    here = [loop for loop in syntax.loops(met[0]) if loop in syntax.loops(met[1])] if met else []
    return here + loops_of(a[len(a) - common :])


def trails(stack: Stack, last_call: Stack, next_call: Stack) -> bool:
    """Whether code that ran between two steps' backward calls is the tail of the first step."""
    met = meeting(stack, last_call)
    if met is None or syntax.end(met[0]) <= syntax.end(met[1]):
        return False
    loop = next(iter(syntax.loops(met[1])), None)
    if loop is not None and not syntax.contains(loop, met[0]):
        return False
    ahead = meeting(stack, next_call)
    return ahead is None or syntax.end(ahead[0]) > syntax.end(ahead[1])
