"""Edits to backward(), grad() and checkpoint() calls."""

import ast

from gradsan.fix.edits import flow, intents
from gradsan.fix.edits.intents import Edits, quote
from gradsan.model.finding import Patch
from gradsan.model.intent import TORCH, Intent, new_call
from gradsan.model.site import Stack
from gradsan.source import files, naming, syntax


def call_at(stack: Stack) -> ast.Call | None:
    """The backward() or grad() call that the user wrote there."""
    node = files.node_at(stack[0]) if stack else None
    return node if isinstance(node, ast.Call) and naming.output_of(node) else None


def _derivative_at(stack: Stack) -> ast.Call | None:
    node = files.node_at(stack[0]) if stack else None
    functional = syntax.calls(node, "jacobian", "hessian", "vjp", "jvp", "hvp", "vhp")
    return node if isinstance(node, ast.Call) and functional else call_at(stack)


def drop_retain(call: ast.Call | None) -> Intent | None:
    return intents.drop_keyword(call, "retain_graph")


def retain(stack: Stack) -> list[Patch]:
    return intents.patches([intents.set_keyword(call_at(stack), "retain_graph", "True")])


def create_graph(stack: Stack) -> list[Patch]:
    call = _derivative_at(stack)
    dropped = (
        [drop_retain(call)] if syntax.keyword(call, "retain_graph") else []
    )  # create_graph implies it
    return intents.patches([intents.set_keyword(call, "create_graph", "True"), *dropped])


def gradient_as_value(stack: Stack, read: ast.Attribute) -> list[Patch]:
    """`y.backward(); g = x.grad` becomes `g = torch.autograd.grad(y, x, create_graph=True)[0]`."""
    call = call_at(stack)
    output = call and naming.output_of(call)
    if call is None or output is None or not naming.is_tensor_backward(call):
        return []
    named = syntax.keyword(call, "gradient")
    seed = [quote(given) for given in (call.args[:1] or ([named.value] if named else []))]
    arguments = ", ".join([quote(output), quote(read.value), *seed, "create_graph=True"])
    above = syntax.parent(read)
    whole = above if isinstance(above, ast.Attribute) and above.attr == "data" else read
    removed = intents.delete(syntax.statement(call))
    return intents.patches(
        [removed, intents.replace(whole, f"{TORCH}.autograd.{new_call('grad')}({arguments})[0]")]
    )


def non_reentrant(stacks: list[Stack]) -> list[Patch]:
    found = [
        node for stack in stacks for node in syntax.nodes_at(stack) if isinstance(node, ast.Call)
    ]
    calls = [call for call in found if syntax.calls(call, "checkpoint", "checkpoint_sequential")]
    return intents.patches(map(_not_reentrant, calls), _transformers_not_reentrant() * (not calls))


def _not_reentrant(call: ast.Call) -> Intent | None:
    options = next((given.value for given in call.keywords if not given.arg), None)
    if options and not syntax.keyword(call, "use_reentrant"):  # it may be among them
        return intents.replace(options, f'{{**{quote(options)}, "use_reentrant": False}}')
    return intents.set_keyword(call, "use_reentrant", "False")


def _transformers_not_reentrant() -> Edits:
    name = "gradient_checkpointing_enable"
    calls = [node for node in files.mentioning(name) if syntax.calls(node, name)]
    return [
        intents.set_keyword(call, "gradient_checkpointing_kwargs", '{"use_reentrant": False}')
        for call in calls
    ]


def remove(stack: Stack) -> list[Patch]:
    call = call_at(stack)
    return intents.patches([intents.delete(syntax.statement(call))]) if call else []


def _is_plain(call: ast.Call) -> bool:
    """A statement of its own that passes nothing but the loss."""
    extra = len(call.args) - (not naming.is_tensor_backward(call)) + len(call.keywords)
    only_retains = extra == bool(syntax.keyword(call, "retain_graph"))
    return (
        only_retains
        and isinstance(syntax.parent(call), ast.Expr)
        and not syntax.calls(call, "grad")
    )


def _loss(call: ast.Call) -> ast.expr:
    output = naming.output_of(call)
    assert output is not None
    return (
        output.args[0]
        if isinstance(output, ast.Call) and syntax.calls(output, "scale") and output.args
        else output
    )


def _between(first: ast.Call, second: ast.Call) -> list[ast.stmt] | None:
    """The statements between two calls of one block."""
    a, b = syntax.statement(first), syntax.statement(second)
    body = syntax.block(a)
    return (
        body[body.index(a) + 1 : body.index(b)]
        if b in body and body.index(a) < body.index(b)
        else None
    )


def _touches_gradients(statements: list[ast.stmt]) -> bool:
    tests = (flow.trains, flow.clears_gradients, flow.handles_gradients)
    return any(test(item) for item in statements for test in tests)


def sum_losses(first_stack: Stack, second_stack: Stack, *, is_scaled: bool) -> list[Patch]:
    first, second = call_at(first_stack), call_at(second_stack)
    if first is None or second is None or not (_is_plain(first) and _is_plain(second)):
        return []
    if first is second:
        return [] if is_scaled else _sum_loop(first)
    if (middle := _between(first, second)) is None:
        return []
    if _touches_gradients(middle):
        return _sum_before_steps(first, second, middle)
    later = syntax.block(syntax.statement(second))
    merged = [first, second]
    for following in later[later.index(syntax.statement(second)) + 1 :]:
        call = following.value if isinstance(following, ast.Expr) else None
        if not (isinstance(call, ast.Call) and naming.output_of(call) and _is_plain(call)):
            break
        merged.append(call)
    rebound = {
        syntax.identifier(name) for item in middle for name in syntax.variables(item, ast.Store)
    }
    if rebound & {syntax.identifier(name) for name in syntax.variables(_loss(first))}:
        return []
    removed = [intents.delete(syntax.statement(call)) for call in merged[:-1]]
    return intents.patches([*removed, *_differentiate_sum(merged)])


def _differentiate_sum(calls: list[ast.Call]) -> Edits:
    last, total = calls[-1], " + ".join(quote(_loss(call)) for call in calls)
    edits: Edits = [intents.replace(_loss(last), total)]
    return edits + ([drop_retain(last)] if syntax.keyword(last, "retain_graph") else [])


def _sum_before_steps(first: ast.Call, second: ast.Call, middle: list[ast.stmt]) -> list[Patch]:
    """Each loss has its own zero_grad() and step(): clear all, differentiate once, then step all."""
    values = {item: item.value if isinstance(item, ast.Expr) else None for item in middle}
    steps = [item for item in middle if syntax.calls(values[item], "step")]
    clears = [item for item in middle if syntax.calls(values[item], "zero_grad")]
    if _touches_gradients([item for item in middle if item not in steps + clears]):
        return []
    last = syntax.statement(second)
    body = syntax.block(last)
    again = {syntax.text(item) for item in body[body.index(last) + 1 :]}
    moved = [quote(item) for item in steps if syntax.text(item) not in again]
    removed = [intents.delete(item) for item in (syntax.statement(first), *steps)]
    added = [intents.insert_after(last, *moved)] if moved else []
    return intents.patches([*removed, *_differentiate_sum([first, second]), *added])


def _sum_loop(call: ast.Call) -> list[Patch]:
    loop = syntax.parent(syntax.statement(call))
    if not (isinstance(loop, ast.For) and len(loop.body) == 1 and naming.is_tensor_backward(call)):
        return []
    loss, target, items = _loss(call), syntax.text(loop.target), quote(loop.iter)
    terms = items if syntax.text(loss) == target else f"{quote(loss)} for {target} in {items}"
    summed = f"{new_call('sum')}({terms}).{new_call('backward')}()"
    return intents.patches([intents.replace(loop, summed)])
