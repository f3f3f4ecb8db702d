"""Which runs a comparison needs. Two are enough if they agree; each further one answers a question that came up."""

import dataclasses
from collections.abc import Callable

from gradsan.compare.judging import confounders, differences, matching, tolerance, verdict
from gradsan.compare.judging.differences import Step
from gradsan.compare.sides import Baseline, IsEnough, NoRecording, Program
from gradsan.model.comparison import SIDES, Comparison
from gradsan.model.recording import Noise, Orders, Recording, Update

Say = Callable[[str], None]


class _Failed(Exception):
    def __init__(self, subject: str, cause: NoRecording) -> None:
        self.comparison = Comparison(None, f"{subject} {cause.reason}", what="failure")
        self.comparison.output = cause.output
        self.comparison.hints = cause.advice


def _is_traced(update: Update) -> bool:
    """Or as far as it can be."""
    return bool(update.trace_fault or (update.trace and update.trace.has_results))


class _Side:
    def __init__(self, name: str, source: Program | Baseline, orders: Orders, say: Say) -> None:
        self.name = name
        self._orders = orders
        self._say = say
        self._eager: Recording | None = None
        self._program = None if isinstance(source, Baseline) else source
        if isinstance(source, Baseline):
            self.recording = dataclasses.replace(
                source.recording, updates=source.recording.updates[: orders.updates]
            )
        else:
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
        """For compiled code, and for updates that were too dear to trace when nothing pointed to them."""
        wanted = self.recording.updates[first - 1 : last]
        if not self.can_run or all(map(_is_traced, wanted)):
            return
        is_compiled = any(update.trace is None for update in wanted)
        # An update by hand shows only afterwards, so the tracing begins one earlier.
        orders = dataclasses.replace(
            self._orders, updates=last, trace_from=max(first - 1, 1), is_eager=is_compiled
        )
        how = "without torch.compile" if is_compiled else f"up to update {last}"
        traced = self._run(orders, f"running {self.name} again, {how}, to follow its ops")
        for own, again in zip(wanted, traced.updates[first - 1 :], strict=False):
            own.trace = again.trace
            own.precision = max(own.precision, again.precision)
        if is_compiled:
            self._eager = traced

    def check_compiler(self) -> None:
        """Once the noise is known: did the uncompiled run, whose ops were traced, give the same gradients?"""
        if self._eager is None:
            return
        pairs = matching.match(self.recording, self._eager)
        last = differences.last_step(differences.steps(self.recording, self._eager, pairs))
        if last and last.wide:
            for update in self.recording.updates[last.number - 1 :]:
                update.changes_when_compiled = True

    def measure_noise(
        self, first: int, precision: float, is_decided: Callable[[int], bool]
    ) -> None:
        """`is_decided` gets the number of each update whose noise has become known."""
        own = self.recording
        is_by_hand = not own.updates[0].groups
        orders = dataclasses.replace(
            self._orders, updates=len(own.updates), trace_from=len(own.updates) + 1
        )
        orders.perturb_from = 1 if is_by_hand else first
        orders.perturbation = tolerance.perturbation(precision)
        own.noise = [{} for _ in range(first - 1)]

        def take(perturbed: Recording) -> bool:
            names = {pair.first: pair.second for pair in matching.match(own, perturbed).pairs}
            while len(own.noise) < min(len(perturbed.updates), len(own.updates)):
                index = len(own.noise)
                own.noise.append(
                    tolerance.noise_between(own.updates[index], perturbed.updates[index], names)
                )
                if is_decided(index + 1):
                    return True
            return False

        announcement = f"running {self.name} again with weights that are rounded otherwise, to measure the noise"
        perturbed = self._run(orders, announcement, take)
        take(perturbed)
        self._require_repeatable(perturbed, first)

    def _require_repeatable(self, again: Recording, number: int) -> None:
        """Otherwise all that differs from run to run would pass for rounding."""
        own = self.recording.updates[number - 1]
        other = again.updates[number - 1] if len(again.updates) >= number else None
        if own.trace is None or other is None or other.trace is None:
            return
        traces = own.trace, other.trace
        confounder = confounders.other_data(own.trace.ops, other.trace.ops, traces, own.precision)
        if confounder or confounders.other_draws(traces, own.precision):
            advice = "gradsan seeds torch, NumPy and random. Seed any other source of chance anew in each run."
            raise _Failed(
                self.name,
                NoRecording("sees other data or random numbers each time", advice=[advice]),
            )


def compare(
    first: Program | Baseline, second: Program | Baseline, orders: Orders, say: Say
) -> Comparison:
    try:
        sides = [
            _Side(f"the {name}", one, orders, say)
            for name, one in zip(SIDES, (first, second), strict=True)
        ]
        comparison = _settle(*sides)
    except _Failed as failure:
        comparison = failure.comparison
    comparison.first, comparison.second = first.label, second.label
    return comparison


def _settle(first: _Side, second: _Side) -> Comparison:
    own, other = first.recording, second.recording
    pairs = matching.match(own, other)

    def last_step() -> Step | None:
        return differences.last_step(differences.steps(own, other, pairs))

    def is_decided(number: int) -> bool:
        while len(known) < min(number, common):
            known.append(differences.next_step(own, other, pairs, known))
        return number >= common or known[-1].ends_comparison

    common = min(len(own.updates), len(other.updates))
    known: list[Step] = []
    suspect = last_step()
    if (
        suspect
        and suspect.wide
        and not confounders.other_weights(own, other, pairs, suspect.number)
    ):
        for side in (first, second):
            if (
                side.recording.updates[suspect.number - 1].trace is None
            ):  # only a trace shows its precision
                side.add_traces(suspect.number, suspect.number)
        _measure_noise([first, second], suspect.number, is_decided)
        if (last := last_step()) and not last.has_same_gradients:
            for side in (first, second):
                side.add_traces(last.number, last.number)
    for side, rival in ((first, second), (second, first)):
        if not side.recording.noise and rival.recording.noise:
            side.recording.noise = _renamed(rival.recording, pairs, to_second=side is second)
        side.check_compiler()
    return verdict.judge(own, other, pairs)


def _measure_noise(sides: list[_Side], first: int, is_decided: Callable[[int], bool]) -> None:
    """On the side that rounds more coarsely, or else on the one with fewer processes. A baseline has its own."""
    precision = max(side.recording.precision for side in sides)
    if any(side.recording.noise and side.recording.precision == precision for side in sides):
        return
    coarsest = [side for side in sides if side.can_run and side.recording.precision == precision]
    if coarsest:
        min(coarsest, key=lambda side: side.recording.ranks).measure_noise(
            first, precision, is_decided
        )


def _renamed(
    recording: Recording, pairs: matching.Matching, *, to_second: bool
) -> list[dict[str, Noise]]:
    names = {pair.first: pair.second for pair in pairs.pairs}
    if not to_second:
        names = {new: old for old, new in names.items()}
    return [
        {names[name]: noise for name, noise in update.items() if name in names}
        for update in recording.noise
    ]


def baseline_of(program: Program, orders: Orders, say: Say) -> Baseline | Comparison:
    """A baseline cannot be run again, so it gets all that a comparison may ask for. Gives why, if it failed."""
    try:
        side = _Side("the program", program, dataclasses.replace(orders, trace_from=1), say)
        side.add_traces(1, len(side.recording.updates))
        side.measure_noise(1, side.recording.precision, lambda number: False)
    except _Failed as failure:
        failure.comparison.first = program.label
        return failure.comparison
    side.check_compiler()
    return Baseline(program.label, side.recording)
