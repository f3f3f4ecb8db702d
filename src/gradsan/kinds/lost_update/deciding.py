"""Which half-precision weights of one optimizer stand still."""

from gradsan.model.probed import HalfStep

ENOUGH_STEPS = 20
_STUCK_PERCENT = 90


class StuckWeights:
    def __init__(self) -> None:
        self.percentages: dict[int, int] = {}
        """Each weight that stands still, with the percentage of its values that do."""
        self.waiting: HalfStep | None = None
        """The step whose figures a GPU has yet to give. They arrive some steps later."""

    def note(self, step: HalfStep) -> None:
        if step.steps >= ENOUGH_STEPS:
            self.waiting = step

    def have_all_moved(self, seen: object) -> bool:
        return not self.percentages

    def take_answers(self) -> HalfStep | None:
        """Gives the waiting step, if its figures are in and show a new set of stuck weights."""
        step = self.waiting
        if step is None:
            return None
        answers = {leaf: percentage.number for leaf, percentage in step.stuck.items()}
        stuck = {}
        for leaf, percentage in answers.items():
            if percentage is None:
                return None
            if percentage >= _STUCK_PERCENT:
                stuck[leaf] = percentage
        is_new = bool(stuck) and stuck.keys() != self.percentages.keys()
        self.percentages = stuck
        self.waiting = None
        return step if is_new else None
