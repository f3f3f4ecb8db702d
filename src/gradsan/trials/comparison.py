"""Compares a patched run with the run before it, and refuses what the edit did not declare."""

from collections import Counter
from collections.abc import Iterator
from itertools import groupby

from gradsan.model.finding import CHANGES
from gradsan.model.run import Comparison, Run
from gradsan.model.trial import FIRST_STEPS, Progress
from gradsan.model.words import count, listing
from gradsan.trials import state
from gradsan.trials.state import Scope
from gradsan.trials.steps import (
    Step,
    by_step,
    describe_steps,
    differing,
    same_bits,
    same_loss,
    shares_a_loss,
)
from gradsan.trials.untouched import Agreement, Untouched


def allows(changes: str, sort: str) -> bool:
    return CHANGES.index(changes) >= CHANGES.index(sort)


def compare(
    before: Run, after: Run, changes: str, scope: Scope | None, *, values: bool = True
) -> Comparison:
    """Without a scope, only losses, gradients and updates are compared."""
    pairs = _pairs(before, after, changes)
    if not pairs:
        return Comparison()
    results = [(pair.after.rank, pair.compare(scope, values=values)) for pair in pairs]
    rejections = [(rank, result) for rank, result in results if result.rejection]
    rank, result = (rejections or results)[0]
    if len(pairs) > 1:
        result.lines = [f"rank {rank}, {line}" for line in result.lines]
    return result


def unsteady_state(first: Run, second: Run) -> set[str]:
    """The names of the values that differ between two runs of one program."""
    names: set[str] = set()
    for pair in _pairs(first, second, "nothing"):
        names |= state.unsteady(pair.before.snapshots, pair.after.snapshots)
    return names


def _pairs(before: Run, after: Run, changes: str) -> list["_Pair"]:
    ranks_before = _by_rank(before)
    ranks_after = _by_rank(after)
    has_raised = any(finding.raises for finding in before.report.findings)
    pairs = []
    for rank in sorted(ranks_before.keys() & ranks_after.keys()):
        pairs.append(_Pair(ranks_before[rank], ranks_after[rank], changes, has_raised=has_raised))
    return pairs


def _by_rank(run: Run) -> dict[int, Progress]:
    """Processes that share a rank cannot be told apart, so they are left out."""
    training = [process for process in run.progress if process.measures]
    if not training:
        training = [process for process in run.progress if process.snapshots]
    sharing = Counter(process.rank for process in training)
    return {process.rank: process for process in training if sharing[process.rank] == 1}


def _reached(progress: Progress, last_step: int) -> set[str]:
    """The keys of the leaves that got a gradient."""
    keys: set[str] = set()
    for measure in progress.measures:
        if measure.what != "update" and measure.step <= last_step:
            keys.update(measure.gradients)
    return keys


def _held(progress: Progress) -> set[str]:
    """The keys of the leaves that an optimizer holds."""
    keys: set[str] = set()
    for measure in progress.measures:
        keys.update(measure.held)
    return keys


def _parameters_among(keys: set[str]) -> set[str]:
    """Other leaves are known by their values, which differ after the first update."""
    return {key for key in keys if not key.startswith("leaf")}


class _Pair:
    """One rank of both runs."""

    def __init__(
        self, before: Progress, after: Progress, changes: str, *, has_raised: bool
    ) -> None:
        self.before = before
        self.after = after
        self.changes = changes
        self.has_raised = has_raised
        self.names = after.names | before.names
        self.held = _held(before) | _held(after)
        self.trained = self._trained_leaves()

    def _trained_leaves(self) -> set[str]:
        """A leaf outside the optimizers counts only if none is held: it is updated by hand."""
        reached_before = _reached(self.before, self.before.step)
        reached = reached_before | _reached(self.after, self.before.step)
        return self.held & reached or _parameters_among(reached) or reached_before

    def compare(self, scope: Scope | None, *, values: bool) -> Comparison:
        training = self._compare_training(values=values)
        if training.rejection or scope is None or not values:
            return training
        rest = Untouched(self.before, self.after, self.changes, self._agreement(), scope).compare()
        return rest if rest.rejection else Comparison(training.lines + rest.lines)

    def _agreement(self) -> Agreement:
        agreement = Agreement()
        for number, before, after in self._steps():
            is_merged = any(measure.step != number for measure in before.measures)
            if before.failed or is_merged or self._describe(before, after)[1] != "nothing":
                return agreement
            if same_bits(before.sent, after.sent) and same_bits(before.followed, after.followed):
                agreement.steps = number
                continue
            agreement.exact = False
            if number == agreement.steps + 1:  # or rounding began in a step that is not measured
                agreement.steps = number
            return agreement
        # A program that catches the error goes another way from there.
        agreement.throughout = not self.has_raised
        return agreement

    def _compare_training(self, *, values: bool) -> Comparison:
        lost = self._lost_gradients()
        if lost:
            return Comparison(rejection=lost)
        sentences: list[tuple[int, str]] = []
        for number, before, after in self._steps():
            may_update_otherwise = before.failed or allows(self.changes, "updates")
            if before.updates != after.updates and not may_update_otherwise:
                updates = count(after.updates, "update")
                return Comparison(rejection=f"step {number} has {updates}, not {before.updates}")
            if not values:
                continue
            sentence, needs = self._describe(before, after)
            is_same = needs == "nothing"
            if number > 1 and not is_same:
                needs = "later-steps"
            if not allows(self.changes, needs):
                return Comparison(rejection=f"step {number}: {sentence}", rests_on_values=True)
            sentences.append((number, sentence if is_same else f"{sentence}, as the fix says"))
            # Once rounding differs, the runs drift apart by themselves.
            values = is_same and same_bits(before.sent, after.sent)
        return Comparison(_summary(sentences))

    def _lost_gradients(self) -> str | None:
        before = _reached(self.before, self.after.step)
        after = _reached(self.after, self.after.step)
        if self.changes == "model":  # its parameters have other keys, so they can only be counted
            fewer = len(before & _held(self.before)) - len(after)
            return f"{count(fewer, 'parameter')} fewer would get a gradient" if fewer > 0 else None
        wanted = self.held if self.changes == "one-loss" else _parameters_among(self.trained)
        lost = (before & wanted) - after
        return f"{self._phrase(sorted(lost))} would get no gradient" if lost else None

    def _steps(self) -> Iterator[tuple[int, Step, Step]]:
        """Each step of the edited run, with what the original did for it."""
        steps_before = by_step(self.before.measures)
        shift = 0
        for number, after in sorted(by_step(self.after.measures).items()):
            before = steps_before.get(number + shift)
            if before is None or (shift and number + shift > FIRST_STEPS):
                return
            merged, added = _merged_to_match(steps_before, number + shift, after)
            if self.changes == "nothing" and same_loss(merged, after):
                before = merged
                shift += added
            if before.failed and number > 1:
                return
            is_last = number + shift >= self.before.step
            if is_last and after.updates and not before.updates:  # it ended before its update
                after = Step([measure for measure in after.measures if measure.what != "update"])
            yield number, before, after

    def _describe(self, before: Step, after: Step) -> tuple[str, str]:
        """What differs, and the least that a fix must declare for that."""
        if before.failed:
            return self._describe_failed(before, after)
        has_same_loss = same_loss(before, after)
        if self.changes == "model":  # its parameters have other keys
            loss = "same loss" if has_same_loss else "another loss"
            return f"{loss}; gradients not compared", "model"
        gradients, differs = self._describe_gradients(before, after)
        if has_same_loss:
            return f"same loss; {gradients}", "one-loss" if differs else "nothing"
        if shares_a_loss(before, after):
            return f"one loss the same and one not; {gradients}", "one-loss"
        return f"loss {sum(after.losses):.6g}, not {sum(before.losses):.6g}; {gradients}", "model"

    def _describe_failed(self, before: Step, after: Step) -> tuple[str, str]:
        reached = count(len(self.trained & after.sent.keys()), "parameter")
        sentence = f"the original gives no gradients to compare; gradient now reaches {reached}"
        are_comparable = 0 < len(before.losses) <= len(after.losses)
        if are_comparable and not shares_a_loss(before, after):
            return f"another loss; {sentence}", "gradients"
        return sentence, "nothing"

    def _describe_gradients(self, before: Step, after: Step) -> tuple[str, bool]:
        """And whether any gradient or update differs."""
        overflowed = before.overflowed | after.overflowed
        reached = before.sent.keys() | after.sent.keys()
        keys = sorted((self.trained & reached) - overflowed)
        sent = differing(before.sent, after.sent, keys, before.tolerance)
        parts = [f"same gradients for {len(keys) - len(sent)} of {count(len(keys), 'parameter')}"]
        if sent:
            parts.append(f"others for {self._phrase(sent)}")
        if overflowed:
            parts.append("the GradScaler skips the update")
            return "; ".join(parts), bool(sent)
        followed = differing(before.followed, after.followed, sorted(self.held), before.tolerance)
        if followed and followed != sent:
            parts.append(f"another update for {self._phrase(followed)}")
        elif sent and not followed:
            parts.append("same updates")
        return "; ".join(parts), bool(sent or followed)

    def _phrase(self, keys: list[str]) -> str:
        layers = []
        for name in filter(None, map(self.names.get, keys)):
            layers.append(f"`{name.rpartition('.')[0] or name}`")
        return listing(layers) or count(len(keys), "parameter")


def _merged_to_match(steps: dict[int, Step], first: int, after: Step) -> tuple[Step, int]:
    """A step with those that follow it, until their losses add up to the edited step's.

    A call in an inner loop counts as a step of its own, until an edit adds up that loop's losses.
    It also gives how many steps were added.
    """
    merged = steps[first]
    added = 0
    while not same_loss(merged, after) and not merged.updates and first + added + 1 in steps:
        added += 1
        merged = Step(merged.measures + steps[first + added].measures)
    return merged, added


def _summary(sentences: list[tuple[int, str]]) -> list[str]:
    lines = []
    for sentence, group in groupby(sentences, key=lambda pair: pair[1]):
        steps = [number for number, _ in group]
        lines.append(f"{describe_steps(steps)}: {sentence}")
    return lines
