"""A variable that holds tensors, and code that rebuilds its containers with each one changed."""

import ast
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from gradsan.fix.edits import scopes
from gradsan.model.holder import RECORDS, Holder, Part
from gradsan.model.intent import TORCH, imported
from gradsan.model.site import Stack
from gradsan.source import effects, files, naming, syntax

_UNKNOWN = "?"
"""Stands for code that cannot be written. It does not parse, so no patch is made with it."""


@dataclass
class Value:
    """A variable that holds a tensor of the graph, perhaps inside containers."""

    name: str
    identifier: str
    made: Stack
    used: Stack = ()
    holders: list[Holder] = field(default_factory=list)
    in_own_loss: bool = True
    """The step that made it also sent gradient through it."""
    made_repeatedly: bool = False
    """Its line is also reached through other callers."""
    unread_while_fresh: bool = False
    """The graph shows that the step which makes it does not use it through this variable."""

    @property
    def layout(self) -> tuple[Part, ...]:
        return self.holders[0].inside if self.holders else ()


def as_containers(parts: Sequence[Part]) -> tuple[Part, ...]:
    """Marks attributes as fields of a collection's items, and not as parts of the variable."""
    marked = []
    for part in parts:
        if part.access == "attribute" and part.container not in RECORDS:
            part = replace(part, container="record")
        marked.append(part)
    return tuple(marked)


def detached(expression: str, layout: Sequence[Part], suffix: str = "") -> str:
    return each_tensor(expression, layout, lambda tensor: f"{tensor}.detach(){suffix}")


def each_tensor(
    expression: str, layout: Sequence[Part], change: Callable[[str], str], item_names: str = "tuvw"
) -> str:
    """Code for the same containers, with each tensor in them changed."""
    if not layout or not item_names:
        return change(expression)
    part = layout[0]
    if part.container == "record":
        return _UNKNOWN
    if part.fields:
        given = ", ".join(f"{name}={change(f'{expression}.{name}')}" for name in part.fields)
        if part.container == "frozen":
            return f"{imported('dataclasses.replace')}({expression}, {given})"
        return f"type({expression})({given})"

    item = item_names[0]
    inner = each_tensor(item, layout[1:], change, item_names[1:])
    if part.mixed and len(layout) == 1:
        inner += f" if {TORCH}.is_tensor({item}) else {item}"
    items = f"{inner} for {item} in {expression}"
    if part.container == "deque":
        return f"{imported('collections.deque')}(({items}), {expression}.maxlen)"
    if part.container == "dict":
        return f"{{key: {inner} for key, {item} in {expression}.items()}}"
    if part.access == "attribute":
        return f"{expression}._make({items})"
    if part.container == "tuple":
        return f"tuple({items})"
    return f"[{items}]"


def rebinding(variable: str, layout: Sequence[Part], suffix: str = "") -> str:
    """The assignment that detaches a variable. Of a dict of mixed values, only one entry is."""
    if layout and layout[0].access == "key" and layout[0].mixed and layout[0].label != "...":
        variable += str(layout[0])
        layout = layout[1:]
    return f"{variable} = {detached(variable, layout, suffix)}"


def rebound(value: Value, variable: str, layout: Sequence[Part], suffix: str = "") -> str:
    """Like `rebinding`, but it also serves a program that can build either an LSTM or a GRU.

    An LSTM's state is a pair and a GRU's a tensor.
    """
    containers = [part.container for part in layout]
    if containers not in ([], ["tuple"]) or not _is_state_of_a_chosen_layer(value):
        return rebinding(variable, layout, suffix)
    single = f"{variable}.detach(){suffix}"
    pair = f"tuple(t.detach(){suffix} for t in {variable})"
    return f"{variable} = {single} if {TORCH}.is_tensor({variable}) else {pair}"


def _is_state_of_a_chosen_layer(value: Value) -> bool:
    call = files.innermost_node(value.made)
    if not isinstance(call, ast.Call):
        return False
    store = syntax.statement(call)
    is_unpacked = any(isinstance(target, ast.Tuple) for target in syntax.targets(store))
    if not is_unpacked and not isinstance(store, ast.Return):
        return False
    return _class_is_chosen(syntax.identifier(call))


def _class_is_chosen(layer: str) -> bool:
    """Whether a layer's class is picked at run time: from a table, by a variable or in branches."""
    classes = set()
    for value in naming.assigned_values(layer):
        built = effects.base(value)  # without .to(device)
        if isinstance(built, ast.IfExp):
            return True
        if not isinstance(built, ast.Call):
            continue
        if isinstance(built.func, ast.Name) and list(scopes.values_of(built.func)):
            return True
        if not isinstance(built.func, ast.Name | ast.Attribute):
            return True
        classes.add(syntax.text(built.func))
    return len(classes) > 1
