"""Sentences and events that several kinds tell."""

from gradsan.model.events import Call
from gradsan.model.finding import Event
from gradsan.model.graph import Node
from gradsan.model.scene import Scene
from gradsan.model.site import innermost
from gradsan.source.excerpts import event


def reached_from(scene: Scene, call: Call) -> str:
    """Empty unless the call is in a helper that the program uses in several places."""
    ways = scene.history.ways_to(call, scene.call)
    return "reached " + ", ".join(f"from {site}" for site in ways) if ways else ""


def call_event(label: str, scene: Scene, earlier: Call | None = None) -> Event:
    call = earlier or scene.call
    package = call.library and call.library.partition(".")[0]
    remark = (
        "inside a reentrant checkpoint"
        if call.nested
        else f"{call.api} is called by {package}"
        if package
        else ""
    )
    return event(
        label,
        innermost(call.stack),
        call.step,
        "; ".join(filter(None, [remark, reached_from(scene, call)])),
    )


def untraced(call: Call, what: str) -> list[str]:
    """A note, unless the call's step was traced."""
    note = (
        f"This step was not traced, so {what} was not seen. `gradsan run --trace` traces every step; compiled code"
        " and other threads are never traced."
    )
    return [] if call.traced else [note]


def unseen_line(node: Node) -> str:
    """Why a node has no line."""
    if node.born < 0:
        return "The value was made before watching began, so its line is not known."
    return (
        "The line that made the value was not seen: a call that had always been the same took a new branch, and"
        " such calls are not recorded. `gradsan run --trace` records every step."
    )
