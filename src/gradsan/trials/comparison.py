"""Compares a patched run with the run before it, and refuses what the edit did not declare."""

from collections.abc import Iterator
from itertools import groupby

from gradsan.model.finding import CHANGES
from gradsan.model.run import Comparison, Run
from gradsan.model.trial import FIRST_STEPS, Progress
from gradsan.model.words import count, listing
from gradsan.trials import state
from gradsan.trials.state import Scope
from gradsan.trials.steps import Step, by_step, differing, same_bits, same_loss, shares_a_loss
from gradsan.trials.untouched import Agreement, Untouched


def allows(changes: str, sort: str) -> bool:
    return CHANGES.index(changes) >= CHANGES.index(sort)


def compare(
    before: Run, after: Run, changes: str, scope: Scope | None, *, values: bool = True
) -> Comparison:
    """Without a scope, only losses, gradients and updates are compared."""
    pairs = _pairs(before, after, changes)
    results = [pair.compare(scope, values=values) for pair in pairs]
    result = next(
        (one for one in results if one.objection), results[0] if results else Comparison()
    )
    if len(results) > 1:
        result.lines = [
            f"rank {pairs[results.index(result)].after.rank}, {line}" for line in result.lines
        ]
    return result


def unsteady_state(first: Run, second: Run) -> set[str]:
    """The names of the values that differ between two runs of one program."""
    names: set[str] = set()
    for pair in _pairs(first, second, "nothing"):
        names |= state.unsteady(pair.before.snapshots, pair.after.snapshots)
    return names


def _pairs(before: Run, after: Run, changes: str) -> list["_Pair"]:
    ours, theirs = _by_rank(before), _by_rank(after)
    has_raised = any(finding.raises for finding in before.report.findings)
    ranks = sorted(ours.keys() & theirs.keys())
    return [_Pair(ours[rank], theirs[rank], changes, has_raised=has_raised) for rank in ranks]


def _by_rank(run: Run) -> dict[int, Progress]:
    """Processes that have no rank cannot be told apart."""
    training = [one for one in run.progress if one.measures] or [
        one for one in run.progress if one.snapshots
    ]
    return {
        one.rank: one for one in training if sum(other.rank == one.rank for other in training) == 1
    }


def _reached(progress: Progress, last: int) -> set[str]:
    calls = [
        measure
        for measure in progress.measures
        if measure.what != "update" and measure.step <= last
    ]
    return {key for call in calls for key in call.gradients}


class _Pair:
    def __init__(
        self, before: Progress, after: Progress, changes: str, *, has_raised: bool
    ) -> None:
        self.before, self.after, self.changes = before, after, changes
        self.has_raised = has_raised
        self.names = after.names | before.names
        self.held = {key for measure in (*before.measures, *after.measures) for key in measure.held}
        reached = _reached(before, before.step) | _reached(after, before.step)
        parameters = {key for key in reached if not key.startswith("leaf")}
        self.trained = self.held & reached or parameters or _reached(before, before.step)
        """A leaf that no optimizer holds counts only if there is none: it may then be updated by hand."""

    def compare(self, scope: Scope | None, *, values: bool) -> Comparison:
        training = self._compare_training(values=values)
        if training.objection or scope is None or not values:
            return training
        rest = Untouched(self.before, self.after, self.changes, self._agreement(), scope).compare()
        return rest if rest.objection else Comparison(training.lines + rest.lines)

    def _agreement(self) -> Agreement:
        agreement = Agreement()
        for number, before, after in self._steps():
            is_merged = any(measure.step != number for measure in before.measures)
            if before.failed or is_merged or self._describe(before, after)[1] != "nothing":
                return agreement
            agreement.exact = same_bits(before.sent, after.sent) and same_bits(
                before.followed, after.followed
            )
            if (
                agreement.exact or number == agreement.steps + 1
            ):  # else rounding began in a step that is not measured
                agreement.steps = number
            if not agreement.exact:
                return agreement
        agreement.throughout = (
            not self.has_raised
        )  # a program that catches the error goes another way from there
        return agreement

    def _compare_training(self, *, values: bool) -> Comparison:
        if lost := self._lost():
            return Comparison(objection=lost)
        told: list[tuple[int, str]] = []
        for number, before, after in self._steps():
            if before.updates != after.updates and not (
                before.failed or allows(self.changes, "updates")
            ):
                return Comparison(
                    objection=f"step {number} has {count(after.updates, 'update')}, not {before.updates}"
                )
            if not values:
                continue
            sentence, needs = self._describe(before, after)
            if number > 1 and needs != "nothing":
                needs = "later-steps"
            if not allows(self.changes, needs):
                return Comparison(objection=f"step {number}: {sentence}", rests_on_values=True)
            told.append((number, sentence + ", as the fix says" * (needs != "nothing")))
            # Once rounding differs, the runs drift apart by themselves.
            values = needs == "nothing" and same_bits(before.sent, after.sent)
        return Comparison(_summary(told))

    def _lost(self) -> str | None:
        before, after = (
            _reached(self.before, self.after.step),
            _reached(self.after, self.after.step),
        )
        if self.changes == "model":  # its parameters have other numbers
            fewer = len(before & {key for one in self.before.measures for key in one.held}) - len(
                after
            )
            return f"{count(fewer, 'parameter')} fewer would get a gradient" if fewer > 0 else None
        # Other leaves are known by their values, which differ after the first update.
        lasting = {key for key in self.trained if not key.startswith("leaf")}
        lost = before & (self.held if self.changes == "one-loss" else lasting) - after
        return f"{self._phrase(sorted(lost))} would get no gradient" if lost else None

    def _steps(self) -> Iterator[tuple[int, Step, Step]]:
        ours, theirs = by_step(self.before.measures), by_step(self.after.measures)
        shift = 0
        for number, after in sorted(theirs.items()):
            if (before := ours.get(number + shift)) is None or (
                shift and number + shift > FIRST_STEPS
            ):
                return
            # A call in an inner loop counts as a step of its own, until an edit adds up that loop's losses.
            merged, extra = before, 0
            while not (same_loss(merged, after) or merged.updates) and (
                more := ours.get(number + shift + extra + 1)
            ):
                merged, extra = Step(merged.measures + more.measures), extra + 1
            if self.changes == "nothing" and same_loss(merged, after):
                before, shift = merged, shift + extra
            if before.failed and number > 1:
                return
            is_cut_off = number + shift >= self.before.step and not before.updates and after.updates
            if is_cut_off:  # the run ended before the step's update
                after = Step([measure for measure in after.measures if measure.what != "update"])
            yield number, before, after

    def _describe(self, before: Step, after: Step) -> tuple[str, str]:
        """What differs, and the least that a fix must declare for that."""
        if before.failed:
            is_same = (
                shares_a_loss(before, after)
                or len(after.losses) < len(before.losses)
                or not before.losses
            )
            reached = count(len(self.trained & after.sent.keys()), "parameter")
            sentence = f"the original gives no gradients to compare; gradient now reaches {reached}"
            return (sentence, "nothing") if is_same else (f"another loss; {sentence}", "gradients")
        if self.changes == "model":  # its parameters have other numbers
            return (
                "same loss" if same_loss(before, after) else "another loss"
            ) + "; other parameters", "model"
        overflowed = before.overflowed | after.overflowed
        keys = sorted(self.trained & (before.sent.keys() | after.sent.keys()) - overflowed)
        sent = differing(before.sent, after.sent, keys, before.tolerance)
        applied = [] if overflowed else sorted(self.held)
        followed = differing(before.followed, after.followed, applied, before.tolerance)
        parts = [f"same gradients for {len(keys) - len(sent)} of {count(len(keys), 'parameter')}"]
        parts += [f"others for {self._phrase(sent)}"] * bool(sent)
        if overflowed:
            parts.append("the GradScaler skips the update")
        elif followed != sent:
            parts.append(
                f"another update for {self._phrase(followed)}" if followed else "same updates"
            )
        if same_loss(before, after):
            return "; ".join(["same loss", *parts]), "one-loss" if sent or followed else "nothing"
        if shares_a_loss(before, after):
            return "; ".join(["one loss the same and one not", *parts]), "one-loss"
        return "; ".join(
            [f"loss {sum(after.losses):.6g}, not {sum(before.losses):.6g}", *parts]
        ), "model"

    def _phrase(self, keys: list[str]) -> str:
        layers = dict.fromkeys(
            name.rpartition(".")[0] or name for key in keys if (name := self.names.get(key))
        )
        return listing(f"`{layer}`" for layer in layers) or count(len(keys), "parameter")


def _summary(told: list[tuple[int, str]]) -> list[str]:
    lines = []
    for sentence, group in groupby(told, key=lambda pair: pair[1]):
        first, *rest = [number for number, _ in group]
        span = f"steps {first} to {rest[-1]}" if rest else f"step {first}"
        is_sampled = bool(rest) and rest[-1] - first > len(rest)
        lines.append(
            f"{len(rest) + 1} of {span}: {sentence}" if is_sampled else f"{span}: {sentence}"
        )
    return lines
