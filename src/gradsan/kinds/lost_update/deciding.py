"""Which half-precision weights of one optimizer stand still."""

from gradsan.model.probed import HalfStep

ENOUGH_STEPS = 20
_STUCK_PERCENT = 90


class Shares:
    def __init__(self) -> None:
        self.stuck: dict[int, int] = {}
        """Each weight that stands still, with the share of its values that do, in percent."""
        self.latest: HalfStep | None = None
        """The step that those shares are from."""
        self.waiting: HalfStep | None = None
        """A GPU's answers arrive some steps later."""

    def note(self, step: HalfStep) -> None:
        if step.steps >= ENOUGH_STEPS:
            self.waiting = step

    def have_all_moved(self, seen: object) -> bool:
        return not self.stuck

    def has_news(self) -> bool:
        """Whether answers have arrived by which other weights are stuck than before."""
        if self.waiting is None:
            return False
        shares = {leaf: share.number for leaf, share in self.waiting.stuck.items()}
        if None in shares.values():
            return False
        before = set(self.stuck)
        self.stuck = {
            leaf: share for leaf, share in shares.items() if share and share >= _STUCK_PERCENT
        }
        self.latest, self.waiting = self.waiting, None
        return bool(self.stuck) and set(self.stuck) != before
