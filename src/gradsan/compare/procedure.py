"""Which runs a comparison needs: two if they agree, and one more for each open question."""

import dataclasses
from collections.abc import Callable

from gradsan.compare.judging import confounders, differences, matching, tolerance, verdict
from gradsan.compare.judging.differences import Step
from gradsan.compare.sides import Baseline, IsEnough, NoRecording, Program
from gradsan.model.comparison import Comparison
from gradsan.model.recording import Orders, Recording, Update

Say = Callable[[str], None]

_SEED_ADVICE = (
    "gradsan seeds torch, NumPy and random. Seed any other source of chance anew in each run."
)


class _Failed(Exception):
    def __init__(self, subject: str, cause: NoRecording) -> None:
        self.comparison = Comparison(None, f"{subject} {cause.reason}", what="failure")
        self.comparison.output = cause.output
        self.comparison.hints = cause.advice


def _needs_trace(update: Update) -> bool:
    if update.trace_fault:  # another run would fail in the same way
        return False
    return update.trace is None or not update.trace.has_results


class _Side:
    def __init__(self, name: str, source: Program | Baseline, orders: Orders, say: Say) -> None:
        self.name = name
        self._orders = orders
        self._say = say
        self._eager: Recording | None = None
        self._program: Program | None = None
        if isinstance(source, Baseline):
            updates = source.recording.updates[: orders.updates]
            self.recording = dataclasses.replace(source.recording, updates=updates)
        else:
            self._program = source
            self.recording = self._run(orders, f"running {name}: {source.label}")

    @property
    def can_run(self) -> bool:
        return self._program is not None

    def _run(
        self, orders: Orders, announcement: str, is_enough: IsEnough = lambda recording: False
    ) -> Recording:
        assert self._program is not None
        self._say(announcement)
        try:
            return self._program.record(orders, is_enough)
        except NoRecording as cause:
            raise _Failed(self.name, cause) from None

    def add_traces(self, first: int, last: int) -> None:
        """Runs again if these updates were compiled, or were too costly to trace the first time."""
        wanted = self.recording.updates[first - 1 : last]
        if not self.can_run or not any(map(_needs_trace, wanted)):
            return
        is_compiled = any(update.trace is None for update in wanted)
        # An update by hand shows only afterwards, so the tracing begins one earlier.
        orders = dataclasses.replace(
            self._orders, updates=last, trace_from=max(first - 1, 1), is_eager=is_compiled
        )
        how = "without torch.compile" if is_compiled else f"up to update {last}"
        traced = self._run(orders, f"running {self.name} again, {how}, to follow its ops")
        for update, again in zip(wanted, traced.updates[first - 1 :], strict=False):
            update.trace = again.trace
            update.precision = max(update.precision, again.precision)
        if is_compiled:
            self._eager = traced

    def check_compiler(self) -> None:
        """Marks the updates that the uncompiled run does not reproduce. Needs the noise."""
        if self._eager is None:
            return
        pairs = matching.match(self.recording, self._eager)
        last = _last_step(self.recording, self._eager, pairs)
        if last and last.wide:
            for update in self.recording.updates[last.number - 1 :]:
                update.changes_when_compiled = True

    def measure_noise(
        self, first: int, precision: float, is_decided: Callable[[int], bool]
    ) -> None:
        """`is_decided` gets the number of each update whose noise has become known."""
        recording = self.recording
        updates = len(recording.updates)
        is_by_hand = not recording.updates[0].groups
        orders = dataclasses.replace(self._orders, updates=updates, trace_from=updates + 1)
        orders.perturb_from = 1 if is_by_hand else first
        orders.perturbation = tolerance.perturbation(precision)
        recording.noise = [{} for _ in range(first - 1)]

        def add_noise(perturbed: Recording) -> bool:
            names = _second_names(matching.match(recording, perturbed))
            for index in range(len(recording.noise), min(len(perturbed.updates), updates)):
                both = recording.updates[index], perturbed.updates[index]
                recording.noise.append(tolerance.noise_between(*both, names))
                if is_decided(index + 1):
                    return True
            return False

        announcement = (
            f"running {self.name} again with weights that are rounded otherwise, "
            "to measure the noise"
        )
        perturbed = self._run(orders, announcement, add_noise)
        add_noise(perturbed)
        self._require_repeatable(perturbed, first)

    def _require_repeatable(self, again: Recording, number: int) -> None:
        """Without this, whatever differs from run to run would pass for rounding."""
        if len(again.updates) < number:
            return
        update = self.recording.updates[number - 1]
        repeated = again.updates[number - 1]
        if update.trace is None or repeated.trace is None:
            return
        traces = update.trace, repeated.trace
        data = confounders.other_data(
            update.trace.ops, repeated.trace.ops, traces, update.precision
        )
        if data or confounders.other_draws(traces, update.precision):
            reason = "sees other data or random numbers each time"
            raise _Failed(self.name, NoRecording(reason, advice=[_SEED_ADVICE]))


def compare(
    first: Program | Baseline, second: Program | Baseline, orders: Orders, say: Say
) -> Comparison:
    try:
        first_side = _Side("the first", first, orders, say)
        second_side = _Side("the second", second, orders, say)
        comparison = _settle(first_side, second_side)
    except _Failed as failure:
        comparison = failure.comparison
    comparison.first = first.label
    comparison.second = second.label
    return comparison


def _settle(first: _Side, second: _Side) -> Comparison:
    recordings = first.recording, second.recording
    pairs = matching.match(*recordings)
    suspect = _last_step(*recordings, pairs)
    if suspect and suspect.wide:
        starts_otherwise = confounders.other_weights(*recordings, pairs, suspect.number)
        if not starts_otherwise:
            _investigate(first, second, pairs, suspect.number)
    names = _second_names(pairs)
    _borrow_noise(first.recording, second.recording, {new: old for old, new in names.items()})
    first.check_compiler()
    _borrow_noise(second.recording, first.recording, names)
    second.check_compiler()
    return verdict.judge(*recordings, pairs)


def _last_step(first: Recording, second: Recording, pairs: matching.Matching) -> Step | None:
    return differences.last_step(differences.steps(first, second, pairs))


def _investigate(first: _Side, second: _Side, pairs: matching.Matching, suspect: int) -> None:
    """Measures the noise from the suspect update on, and traces the update that still differs."""
    recordings = first.recording, second.recording
    common = min(len(first.recording.updates), len(second.recording.updates))
    steps: list[Step] = []

    def is_decided(number: int) -> bool:
        while len(steps) < min(number, common):
            steps.append(differences.next_step(*recordings, pairs, steps))
        return number >= common or steps[-1].ends_comparison

    for side in (first, second):
        # Only a trace shows in which precision the ops ran.
        if side.recording.updates[suspect - 1].trace is None:
            side.add_traces(suspect, suspect)
    _measure_noise([first, second], suspect, is_decided)
    last = _last_step(*recordings, pairs)
    if last and not last.has_same_gradients:
        for side in (first, second):
            side.add_traces(last.number, last.number)


def _measure_noise(sides: list[_Side], first: int, is_decided: Callable[[int], bool]) -> None:
    """Runs the side that rounds more coarsely, or else the one with fewer processes."""
    precision = max(side.recording.precision for side in sides)
    coarsest = [side for side in sides if side.recording.precision == precision]
    if any(side.recording.noise for side in coarsest):  # a baseline brings its own
        return
    runnable = [side for side in coarsest if side.can_run]
    if runnable:
        cheapest = min(runnable, key=lambda side: side.recording.ranks)
        cheapest.measure_noise(first, precision, is_decided)


def _second_names(pairs: matching.Matching) -> dict[str, str]:
    """Maps each weight's name in the first run to its name in the second."""
    return {pair.first: pair.second for pair in pairs.pairs}


def _borrow_noise(borrower: Recording, lender: Recording, names: dict[str, str]) -> None:
    """`names` maps the lender's names of weights to the borrower's."""
    if borrower.noise:
        return
    borrowed = []
    for update in lender.noise:
        borrowed.append({names[name]: noise for name, noise in update.items() if name in names})
    borrower.noise = borrowed


def record_baseline(program: Program, orders: Orders, say: Say) -> Baseline | Comparison:
    """Records all that a later comparison may need, since a baseline cannot be run again.

    If that fails, it returns a comparison that says why.
    """
    try:
        side = _Side("the program", program, dataclasses.replace(orders, trace_from=1), say)
        side.add_traces(1, len(side.recording.updates))
        side.measure_noise(1, side.recording.precision, lambda number: False)
    except _Failed as failure:
        failure.comparison.first = program.label
        return failure.comparison
    side.check_compiler()
    return Baseline(program.label, side.recording)
