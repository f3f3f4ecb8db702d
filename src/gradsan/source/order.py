"""How two places of a running program lie in its loops."""

import ast

from gradsan.model.site import Site, Stack, divergence
from gradsan.source import syntax
from gradsan.source.files import node_at


def meeting(a: Stack, b: Stack) -> tuple[ast.expr | ast.stmt, ast.expr | ast.stmt] | None:
    """The code at which each stack stands in the last frame that they share."""
    parting = divergence(a, b)
    if parting is None:
        return None
    first = _running_code(a[parting[0]])
    second = _running_code(b[parting[1]])
    if first is None or second is None:
        return None
    return first, second


def _running_code(site: Site) -> ast.expr | ast.stmt | None:
    node = node_at(site)
    if isinstance(node, ast.For):  # the loop is asking a generator for its next item
        return node.iter
    return node


def loops_of(stack: Stack) -> list[ast.AST]:
    """All loops around a place, through its callers, innermost first."""
    loops = []
    for node in syntax.nodes_at(stack):
        loops += syntax.loops(node)
    return loops


def shared_loops(a: Stack, b: Stack) -> list[ast.AST]:
    common = 0
    while common < min(len(a), len(b)) and a[-1 - common] == b[-1 - common]:
        common += 1
    in_callers = loops_of(a[len(a) - common :])
    met = meeting(a, b)
    if met is None:
        return in_callers
    first, second = met
    return [loop for loop in syntax.loops(first) if loop in syntax.loops(second)] + in_callers


def trails(stack: Stack, last_call: Stack, next_call: Stack) -> bool:
    """Whether code that ran between two steps' backward calls is the tail of the first step."""
    met = meeting(stack, last_call)
    if met is None:
        return False
    code, call = met
    if syntax.end(code) <= syntax.end(call):
        return False
    loop = syntax.innermost_loop(call)
    if loop and not syntax.contains(loop, code):
        return False
    met = meeting(stack, next_call)
    if met is None:
        return True
    code, call = met
    return syntax.end(code) > syntax.end(call)
