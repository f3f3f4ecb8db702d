"""The lines of nodes that went unrecorded, worked out from recorded calls with the same nodes.

A node's offset is the number of nodes that its call had made before it.
"""

from dataclasses import dataclass, field
from functools import cached_property

from gradsan.model.site import Stack

_MOST_TEMPLATES = 4


@dataclass(eq=False)
class Template:
    """The nodes of one call, by offset."""

    length: int = 0
    stacks: dict[int, Stack] = field(default_factory=dict)
    names: dict[int, str] = field(default_factory=dict)
    """The ops of the nodes that a walk has visited."""

    @cached_property
    def lines(self) -> set[Stack]:
        return set(self.stacks.values())

    def line_at(self, offset: int, name: str) -> Stack:
        """Empty if the node there was made by another op."""
        if self.names.get(offset, name) != name:
            return ()
        return self.stacks.get(offset, ())


@dataclass(eq=False)
class Callee:
    """What one place of a training loop calls."""

    entry_path: list[int]
    """The places from that one down to the next frame of the user's. Empty if there is none."""
    templates: dict[int, Template] = field(default_factory=dict)
    """By length."""
    runs: int = 0
    is_irregular: bool = False
    """Whether it has made different nodes in different runs."""

    @property
    def usual(self) -> Template:
        return next(iter(self.templates.values()))

    @property
    def is_full(self) -> bool:
        return len(self.templates) >= _MOST_TEMPLATES

    def learn(self, new: Template) -> Template:
        """Gives the template that stands for runs of this length."""
        self.runs += 1
        known = self.templates.setdefault(new.length, new)
        if known.stacks != new.stacks:
            # Two branches of one length cannot be told apart, so only what they share is kept.
            known.stacks = dict(known.stacks.items() & new.stacks.items())
            self.is_irregular = True
        if len(self.templates) > 1:
            self.is_irregular = True
        return known

    def line_of(self, offset: int, length: int, name: str) -> tuple[Stack, bool]:
        """And whether it is inferred. All nodes of a call into a library have the caller's line."""
        if not self.entry_path:
            return self.usual.stacks[0], False
        template = self.templates.get(length)
        if template is None:
            return (), True
        return template.line_at(offset, name), True


Gap = tuple[int, int, Callee, bool]
"""The start and stop of unrecorded sequence numbers, their callee, and whether it returned."""
