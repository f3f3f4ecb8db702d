"""No edit may evaluate anything with a possible effect more often than the program did.

A second `x.mul_(0.99)`, `next(batches)` or `torch.randn(3)` raises nothing and changes the result.
So an edit may only move such code, and the calls in its own code must be pure or marked with
`new_call()`. That also refuses the user's text where it was pasted in and not quoted. An edit whose
purpose is to run code again says so with `intents.rerun()`, and may then repeat what has no effect
that shows in its text.
"""

import ast
from collections.abc import Sequence

from gradsan.fix.rewrite.contents import NEW_CALL, Contents, Copy
from gradsan.source import effects, syntax

_Branching = ast.If | ast.IfExp | ast.BoolOp | ast.Match | ast.ExceptHandler
_Exit = ast.Return | ast.Continue | ast.Break
_CACHES = ("cached_property", "lru_cache", "cache")


def repeats_an_effect(edit: Sequence[Contents]) -> bool:
    if any(map(_has_unmarked_effect, edit)):
        return True
    repeated = _repeated(edit)
    if any(part.intent.reruns for part in edit):
        return not effects.can_run_again(repeated)
    return any(map(effects.may_have_effect, repeated))


def _has_unmarked_effect(part: Contents) -> bool:
    # A statement that replaces another may write once, as `w -= step` does for `w = w - step`.
    writes_left = int(part.intent.action == "rewrite")
    for node in part.new_nodes:
        if not effects.may_have_effect(node) or syntax.identifier(node).startswith(NEW_CALL):
            continue
        if isinstance(node, ast.Subscript):
            continue  # as in `states[0] = states[0].detach()`; its value is judged on its own
        if not (isinstance(node, ast.stmt) and writes_left):
            return True
        writes_left -= 1
    return False


def _repeated(edit: Sequence[Contents]) -> list[ast.AST]:
    """The user's nodes that may be evaluated more often after the edit."""
    removed: set[ast.AST] = set()
    for part in edit:
        if part.removes_target:
            removed.update(ast.walk(part.target))
    unspent = set(removed)  # each removed node makes up for one copy of it
    repeated: list[ast.AST] = []
    for part in edit:
        for copy in part.copies:
            if not isinstance(copy.node, ast.expr | ast.stmt):
                continue
            if copy.node in unspent and not _moves_to_a_busier_place(copy, part.target, removed):
                unspent.remove(copy.node)
            else:
                repeated.append(copy.node)
    for part in edit:
        for code in _unguarded(part, unspent):
            repeated += ast.walk(code)
    return repeated


def _moves_to_a_busier_place(copy: Copy, place: ast.AST, removed: set[ast.AST]) -> bool:
    old_loops = set(syntax.loops(copy.quoted))
    new_loops = set(syntax.loops(place))
    if copy.loops > len((old_loops - new_loops) & removed) or not new_loops <= old_loops:
        return True
    function = syntax.scope(place)
    if function is not syntax.scope(copy.quoted):
        return getattr(function, "name", "") != "__init__"  # it runs once, before any other method
    return not _conditions(copy.quoted) <= _conditions(place)


def _conditions(node: ast.AST) -> set[tuple[ast.AST, bool]]:
    """The branches that the node is in, each with whether it is the `else`."""
    conditions: set[tuple[ast.AST, bool]] = set()
    for above in syntax.enclosing(node):
        if isinstance(above, _Branching) and node is not getattr(above, "test", None):
            otherwise = getattr(above, "orelse", [])
            if not isinstance(otherwise, list):  # that of a conditional expression
                otherwise = [otherwise]
            conditions.add((above, node in otherwise))
        node = above
    return conditions


def _unguarded(part: Contents, dropped: set[ast.AST]) -> list[ast.stmt]:
    """The statements that lose the test, early exit or cache which kept them from running."""
    target = part.target
    if part.intent.action == "unwrap":
        return target.body if isinstance(target, ast.If) else []
    function = syntax.scope(target)
    if not isinstance(function, syntax.Function):
        body = syntax.body_of(syntax.innermost_loop(target))
    elif target in function.decorator_list:
        return function.body if syntax.identifier(target) in _CACHES else []
    else:
        body = function.body
    drops_an_exit = any(isinstance(node, _Exit) and node in dropped for node in ast.walk(target))
    adds_an_exit = any(isinstance(node, _Exit) for node in part.new_nodes)
    if adds_an_exit or not drops_an_exit:
        return []
    return [statement for statement in body if syntax.end(statement) > syntax.end(target)]
