"""The lines of nodes that went unrecorded, worked out from recorded calls that made the same nodes."""

from dataclasses import dataclass, field
from functools import cached_property

from gradsan.model.site import Stack

_MOST_TEMPLATES = 4


@dataclass(eq=False)
class Template:
    """The nodes of one call, each by how many were made before it."""

    length: int = 0
    stacks: dict[int, Stack] = field(default_factory=dict)
    names: dict[int, str] = field(default_factory=dict)
    """Of those that a walk has come by."""

    @cached_property
    def lines(self) -> set[Stack]:
        return set(self.stacks.values())

    def fits(self, offset: int, name: str) -> bool:
        return offset in self.stacks and self.names.get(offset, name) == name


@dataclass(eq=False)
class Callee:
    """What one place of a loop calls."""

    way_in: list[int]
    """The places from that one down to the next frame of the user's; empty if the call has none."""
    templates: dict[int, Template] = field(default_factory=dict)
    """By length."""
    agreements: int = 0
    is_irregular: bool = False

    @property
    def usual(self) -> Template:
        return next(iter(self.templates.values()))

    @property
    def is_full(self) -> bool:
        return len(self.templates) >= _MOST_TEMPLATES

    def learn(self, new: Template) -> Template:
        known = self.templates.setdefault(new.length, new)
        if (
            known is not new and known.stacks != new.stacks
        ):  # two branches of one length, which no count tells apart
            known.stacks = {
                offset: stack
                for offset, stack in known.stacks.items()
                if new.stacks.get(offset) == stack
            }
            self.is_irregular = True
        self.is_irregular |= len(self.templates) > 1
        self.agreements += 1
        return known

    def line_of(self, offset: int, length: int, name: str) -> tuple[Stack, bool]:
        """And whether it is inferred. All nodes of a call into a library are known to have its line."""
        if not self.way_in:
            return self.usual.stacks[0], False
        template = self.templates.get(length)
        return template.stacks[offset] if template and template.fits(offset, name) else (), True


Gap = tuple[int, int, Callee, bool]
"""A range of sequence numbers that went unrecorded, and whether its call was seen to return."""
