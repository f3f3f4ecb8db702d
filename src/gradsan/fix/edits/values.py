"""A variable that holds tensors, and how to write the same containers with each tensor changed."""

import ast
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from gradsan.fix.edits import scopes
from gradsan.model.holder import RECORDS, Holder, Part
from gradsan.model.intent import TORCH, imported
from gradsan.model.site import Stack
from gradsan.source import effects, files, naming, syntax

_UNKNOWN = "?"
"""For what cannot be written: it does not parse, so no patch is made with it."""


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
    """Marks attributes as fields of a collection's items, so that they are not taken for the variable."""
    return tuple(
        replace(p, container="record")
        if p.access == "attribute" and p.container not in RECORDS
        else p
        for p in parts
    )


def detached(expression: str, layout: Sequence[Part], suffix: str = "") -> str:
    return each_tensor(expression, layout, lambda tensor: f"{tensor}.detach(){suffix}")


def each_tensor(
    expression: str, layout: Sequence[Part], change: Callable[[str], str], item_names: str = "tuvw"
) -> str:
    """The same containers, with each tensor in them changed."""
    if not layout or not item_names:
        return change(expression)
    part, item = layout[0], item_names[0]
    inner = each_tensor(item, layout[1:], change, item_names[1:])
    if part.mixed and len(layout) == 1:
        inner += f" if {TORCH}.is_tensor({item}) else {item}"
    if part.container == "record":
        return _UNKNOWN
    if part.fields:
        given = ", ".join(f"{name}={change(f'{expression}.{name}')}" for name in part.fields)
        if part.container == "frozen":
            return f"{imported('dataclasses.replace')}({expression}, {given})"
        return f"type({expression})({given})"
    if part.container == "deque":
        return f"{imported('collections.deque')}(({inner} for {item} in {expression}), {expression}.maxlen)"
    if part.container == "dict":
        return f"{{key: {inner} for key, {item} in {expression}.items()}}"
    if part.access == "attribute":
        return f"{expression}._make({inner} for {item} in {expression})"
    return (
        f"tuple({inner} for {item} in {expression})"
        if part.container == "tuple"
        else f"[{inner} for {item} in {expression}]"
    )


def rebinding(variable: str, layout: Sequence[Part], suffix: str = "") -> str:
    if layout and layout[0].access == "key" and layout[0].mixed and layout[0].label != "...":
        variable, layout = (
            variable + str(layout[0]),
            layout[1:],
        )  # a dict of all sorts: only this entry
    return f"{variable} = {detached(variable, layout, suffix)}"


def rebound(value: Value, variable: str, layout: Sequence[Part], suffix: str = "") -> str:
    """An LSTM's state is a pair and a GRU's a tensor, so a program that can build either needs an edit for both."""
    node = files.node_at(value.made[0]) if value.made else None
    if (
        node
        and isinstance(node, ast.Call)
        and [part.container for part in layout] in ([], ["tuple"])
    ):
        store = syntax.statement(node)
        is_unpacked = isinstance(store, ast.Return) or any(
            isinstance(t, ast.Tuple) for t in syntax.targets(store)
        )
        if is_unpacked and _class_is_chosen(syntax.identifier(node)):
            pair = f"tuple(t.detach(){suffix} for t in {variable})"
            return f"{variable} = {variable}.detach(){suffix} if {TORCH}.is_tensor({variable}) else {pair}"
    return rebinding(variable, layout, suffix)


def _class_is_chosen(layer: str) -> bool:
    """Whether the program picks the class of a layer as it runs: from a table, by a variable or in branches."""
    classes = set()
    for store in naming.stores(layer):
        target = syntax.stores_into(store, layer)
        built = syntax.value_for(target) if target and isinstance(store, ast.Assign) else None
        built = built and effects.base(built)  # without .to(device)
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
