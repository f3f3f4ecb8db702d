"""Edits to backward(), grad() and checkpoint() calls."""

import ast

from gradsan.fix.edits import flow, intents
from gradsan.fix.edits.intents import Edits, quote
from gradsan.model.finding import Patch
from gradsan.model.intent import TORCH, Intent, new_call
from gradsan.model.site import Stack
from gradsan.source import files, naming, syntax

_FUNCTIONAL = ("jacobian", "hessian", "vjp", "jvp", "hvp", "vhp")


def call_at(stack: Stack) -> ast.Call | None:
    """The backward() or grad() call that the user wrote there."""
    node = files.innermost_node(stack)
    if isinstance(node, ast.Call) and naming.output_of(node):
        return node
    return None


def _derivative_at(stack: Stack) -> ast.Call | None:
    """Like `call_at`, but the calls of torch.autograd.functional count too."""
    node = files.innermost_node(stack)
    if isinstance(node, ast.Call) and syntax.calls(node, *_FUNCTIONAL):
        return node
    return call_at(stack)


def drop_retain(call: ast.Call | None) -> Intent | None:
    return intents.drop_keyword(call, "retain_graph")


def retain(stack: Stack) -> list[Patch]:
    return intents.patches([intents.set_keyword(call_at(stack), "retain_graph", "True")])


def create_graph(stack: Stack) -> list[Patch]:
    call = _derivative_at(stack)
    edits = [intents.set_keyword(call, "create_graph", "True")]
    if syntax.keyword(call, "retain_graph"):  # create_graph implies it
        edits.append(drop_retain(call))
    return intents.patches(edits)


def gradient_as_value(stack: Stack, read: ast.Attribute) -> list[Patch]:
    """`y.backward(); g = x.grad` becomes `g = torch.autograd.grad(y, x, create_graph=True)[0]`."""
    call = call_at(stack)
    if call is None:
        return []
    output = naming.output_of(call)
    if output is None or not naming.is_tensor_backward(call):
        return []
    arguments = [quote(output), quote(read.value)]
    if call.args:
        arguments.append(quote(call.args[0]))
    elif gradient := syntax.keyword(call, "gradient"):
        arguments.append(quote(gradient.value))
    arguments.append("create_graph=True")

    above = syntax.parent(read)
    if isinstance(above, ast.Attribute) and above.attr == "data":
        read = above
    grad_call = f"{TORCH}.autograd.{new_call('grad')}({', '.join(arguments)})[0]"
    return intents.patches(
        [intents.delete(syntax.statement(call)), intents.replace(read, grad_call)]
    )


def non_reentrant(stacks: list[Stack]) -> list[Patch]:
    edits: Edits = []
    for node in syntax.nodes_at_all(stacks):
        if isinstance(node, ast.Call) and syntax.calls(node, "checkpoint", "checkpoint_sequential"):
            edits.append(_not_reentrant(node))
    if not edits:  # Transformers makes the checkpoint() calls itself
        options = '{"use_reentrant": False}'
        for call in naming.calls_of("gradient_checkpointing_enable"):
            edits.append(intents.set_keyword(call, "gradient_checkpointing_kwargs", options))
    return intents.patches(edits)


def _not_reentrant(call: ast.Call) -> Intent | None:
    unpacked = [given.value for given in call.keywords if not given.arg]
    if unpacked and not syntax.keyword(call, "use_reentrant"):  # `**options` may already set it
        options = unpacked[0]
        return intents.replace(options, f'{{**{quote(options)}, "use_reentrant": False}}')
    return intents.set_keyword(call, "use_reentrant", "False")


def remove(stack: Stack) -> list[Patch]:
    call = call_at(stack)
    return intents.patches([intents.delete(syntax.statement(call))]) if call else []


def _is_plain(call: ast.Call) -> bool:
    """Whether a backward() call is a whole statement that passes only its loss and retain_graph."""
    if syntax.calls(call, "grad") or not isinstance(syntax.parent(call), ast.Expr):
        return False
    expected = 0
    if not naming.is_tensor_backward(call):
        expected += 1
    if syntax.keyword(call, "retain_graph"):
        expected += 1
    return len(call.args) + len(call.keywords) == expected


def _loss(call: ast.Call) -> ast.expr:
    """`loss` in `loss.backward()` and in `scaler.scale(loss).backward()`."""
    output = naming.output_of(call)
    assert output is not None
    if isinstance(output, ast.Call) and syntax.calls(output, "scale") and output.args:
        return output.args[0]
    return output


def _touches_gradients(statements: list[ast.stmt]) -> bool:
    for item in statements:
        if flow.trains(item) or flow.clears_gradients(item) or flow.handles_gradients(item):
            return True
    return False


def sum_losses(first_stack: Stack, second_stack: Stack, *, is_scaled: bool) -> list[Patch]:
    """`a.backward(); b.backward()` becomes `(a + b).backward()`."""
    first = call_at(first_stack)
    second = call_at(second_stack)
    if first is None or second is None or not _is_plain(first) or not _is_plain(second):
        return []
    if first is second:
        return [] if is_scaled else _sum_loop(first)
    later = syntax.following(syntax.statement(first))
    if syntax.statement(second) not in later:
        return []
    between = later[: later.index(syntax.statement(second))]
    if _touches_gradients(between):
        return _sum_before_steps(first, second, between)

    loss_inputs = syntax.identifiers(_loss(first))
    if any(loss_inputs & syntax.identifiers(item, ast.Store) for item in between):
        return []
    merged = [first, second, *_backward_calls_after(second)]
    removed = [intents.delete(syntax.statement(call)) for call in merged[:-1]]
    return intents.patches([*removed, *_differentiate_sum(merged)])


def _backward_calls_after(call: ast.Call) -> list[ast.Call]:
    """The plain backward() calls that follow, with no other statement in between."""
    calls = []
    for statement in syntax.following(syntax.statement(call)):
        match statement:
            case ast.Expr(value=ast.Call() as other) if naming.output_of(other) and _is_plain(
                other
            ):
                calls.append(other)
            case _:
                break
    return calls


def _differentiate_sum(calls: list[ast.Call]) -> Edits:
    last = calls[-1]
    total = " + ".join(quote(_loss(call)) for call in calls)
    edits: Edits = [intents.replace(_loss(last), total)]
    if syntax.keyword(last, "retain_graph"):
        edits.append(drop_retain(last))
    return edits


def _sum_before_steps(first: ast.Call, second: ast.Call, between: list[ast.stmt]) -> list[Patch]:
    """Each loss has its own zero_grad() and step(): clear all, run backward once, then step all."""
    steps = []
    for item in between:
        call = item.value if isinstance(item, ast.Expr) else None
        if syntax.calls(call, "step"):
            steps.append(item)
        elif not syntax.calls(call, "zero_grad") and _touches_gradients([item]):
            return []
    last = syntax.statement(second)
    already_later = set(map(syntax.text, syntax.following(last)))
    moved = [quote(item) for item in steps if syntax.text(item) not in already_later]
    edits = [intents.delete(syntax.statement(first)), *map(intents.delete, steps)]
    edits += _differentiate_sum([first, second])
    if moved:
        edits.append(intents.insert_after(last, *moved))
    return intents.patches(edits)


def _sum_loop(call: ast.Call) -> list[Patch]:
    loop = syntax.parent(syntax.statement(call))
    if not (isinstance(loop, ast.For) and len(loop.body) == 1 and naming.is_tensor_backward(call)):
        return []
    loss = _loss(call)
    target = syntax.text(loop.target)
    terms = quote(loop.iter)
    if syntax.text(loss) != target:
        terms = f"{quote(loss)} for {target} in {terms}"
    summed = f"{new_call('sum')}({terms}).{new_call('backward')}()"
    return intents.patches([intents.replace(loop, summed)])
