"""Who holds a tensor: the way from a variable to it."""

from dataclasses import dataclass
from typing import Literal

from gradsan.model.site import Site

RECORDS = ("tuple", "record", "frozen", "distribution")
"""Containers whose attributes are items, and no variables."""


@dataclass(frozen=True, slots=True)
class Part:
    """One step into a container."""

    access: Literal["attribute", "index", "key", "hidden"]
    label: str
    container: str = ""
    size: int = 0
    mixed: bool = False
    """The container's items are not all of one type."""
    bounded: bool = False
    fields: tuple[str, ...] = ()
    """Of a frozen dataclass or a distribution: the tensors from which one like it is built."""

    def __str__(self) -> str:
        if self.access == "hidden":
            return ""
        return f".{self.label}" if self.access == "attribute" else f"[{self.label}]"


@dataclass(frozen=True, slots=True)
class Holder:
    root: str
    parts: tuple[Part, ...] = ()
    frame: Site | None = None
    """The running frame in which `root` is a variable; None for closures and other modules."""

    def __str__(self) -> str:
        return self.root + "".join(map(str, self.parts))

    @property
    def depth(self) -> int:
        """How many parts belong to the variable, and not to the containers inside it."""
        depth = 0
        for position, part in enumerate(self.parts, 1):
            if part.access == "attribute" and part.container not in RECORDS:
                depth = position
        return depth

    @property
    def variable(self) -> str:
        """`model.state` for `model.state[0]`."""
        return str(Holder(self.root, self.parts[: self.depth]))

    @property
    def identifier(self) -> str:
        """`state` for `model.state[0]`."""
        return self.parts[self.depth - 1].label if self.depth else self.root

    @property
    def inside(self) -> tuple[Part, ...]:
        return self.parts[self.depth :]

    def collection(self) -> "Holder | None":
        """The same path, ending in the largest container on the way."""
        containers = []
        for position, part in enumerate(self.parts, 1):
            if part.access in ("index", "key") and part.container != "module":
                containers.append((part.size, position))
        if not containers:
            return None
        _, position = max(containers)
        return Holder(self.root, self.parts[:position], self.frame)
