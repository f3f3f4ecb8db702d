"""The checksums by which the weights of several ranks are compared."""

from dataclasses import dataclass, field

from gradsan.model.site import Site

_FIRST_KEPT = _LAST_KEPT = 8
_MOST_KEPT = 64


@dataclass(slots=True)
class SharedWeight:
    key: str
    """The same on every rank that has this weight."""
    name: str = ""
    group: list[int] = field(default_factory=list)
    """The ranks over which DDP averages its gradient, if it does."""
    began_constant: bool = False
    """Whether its values were all alike at the start. Shards then begin equal by chance."""
    hardware: str = ""
    """The type of processor that updates it. Another type may round the same update otherwise."""


@dataclass(slots=True)
class Sample:
    updates: int
    checksums: list[int]


@dataclass(slots=True)
class RankLog:
    """The weights of one optimizer on one rank."""

    rank: int
    ranks: int
    optimizer: int
    weights: list[SharedWeight]
    samples: list[Sample] = field(default_factory=list)
    stepped: Site | None = None
    stepped_source: str = ""
    exchanges_weights: bool = False
    """Whether the program sends weights between the ranks after its updates, as local SGD does."""

    def extend(self, later: "RankLog") -> None:
        """A long run is thinned out in the middle, alike on every rank."""
        self.exchanges_weights |= later.exchanges_weights
        self.stepped, self.stepped_source = later.stepped, later.stepped_source
        self.samples += later.samples
        if len(self.samples) > _MOST_KEPT:
            del self.samples[_FIRST_KEPT:-_LAST_KEPT:2]
