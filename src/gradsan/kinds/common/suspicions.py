"""Findings that wait: for a GPU to confirm them, and for later steps that could disprove them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from gradsan.kinds.interface import Provisional, Retraction, Verdict
from gradsan.model.finding import Finding
from gradsan.model.leaves import Reply


@dataclass
class Suspicion:
    finding: Finding
    is_disproved: Callable[[], object]
    certain_at: int
    """The step at which it is printed without waiting for the end."""
    objection: Reply | None = None
    """It is not told until this has arrived, and only if it is no."""
    is_told: bool = False


class Suspicions(list[Suspicion]):
    def review(self, step: int) -> Iterable[Verdict]:
        for one in list(self):
            objection = one.objection.value if one.objection else False
            if objection or one.is_disproved():
                self.remove(one)
                yield from [Retraction(one.finding)] * one.is_told
            elif objection is False and step >= one.certain_at:
                self.remove(one)
                yield one.finding
            elif objection is False and not one.is_told:
                one.is_told = True
                yield Provisional(one.finding)
