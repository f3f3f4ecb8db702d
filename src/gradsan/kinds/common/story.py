"""Sentences and events that several kinds tell."""

from gradsan.model.events import Call
from gradsan.model.finding import Event
from gradsan.model.graph import Node
from gradsan.model.scene import Scene
from gradsan.model.site import innermost
from gradsan.source.excerpts import event

MOST_NAMES = 5
"""How many names a finding lists for one tensor or fault."""


def reached_from(scene: Scene, call: Call) -> str:
    """Names the callers, if the call is in a helper that the program uses in several places."""
    callers = scene.history.ways_to(call, scene.call)
    if not callers:
        return ""
    return "reached " + ", ".join(f"from {site}" for site in callers)


def call_event(label: str, scene: Scene, earlier: Call | None = None) -> Event:
    """The event for an earlier backward call, or else for the scene's own."""
    call = earlier or scene.call
    remarks = []
    if call.nested:
        remarks.append("inside a reentrant checkpoint")
    elif call.library:
        package = call.library.partition(".")[0]
        remarks.append(f"{call.api} is called by {package}")
    callers = reached_from(scene, call)
    if callers:
        remarks.append(callers)
    return event(label, innermost(call.stack), call.step, "; ".join(remarks))


def untraced(call: Call, what: str) -> list[str]:
    """A note that `what` was not seen, unless the call's step was traced."""
    if call.traced:
        return []
    return [
        f"This step was not traced, so {what} was not seen. `gradsan run --trace` traces every"
        " step; compiled code and other threads are never traced."
    ]


def unseen_line(node: Node) -> str:
    """Why a node has no line."""
    if node.born < 0:
        return "The value was made before watching began, so its line is not known."
    return (
        "The line that made the value was not seen: a call that had always been the same took a new"
        " branch, and such calls are not recorded. `gradsan run --trace` records every step."
    )
