"""Why two correct programs may get other gradients: other weights, data or random numbers."""

import math
from dataclasses import dataclass, field

from gradsan.compare.judging.matching import Matching
from gradsan.compare.judging.summaries import agree
from gradsan.model.comparison import SIDES, Line
from gradsan.model.recording import Draw, Op, Recording, SourceLine, Summary, Trace, Update
from gradsan.model.words import count, listing

_SAME_DATA = 1e-4
_NO_DROPOUT = "--no-dropout switches dropout off in both."
_NO_NOISE = (
    "Draw them for the whole batch, before it is split and outside compiled code, "
    "or switch this noise off."
)
_SAME_WEIGHTS = (
    "Give both the same starting weights: call torch.manual_seed(0) just before the model is "
    "built, or load one checkpoint in both. Layers that are built in another order draw other "
    "numbers."
)
_SAME_EXAMPLES = (
    "Each update must get the same examples in both runs, however they are split into parts or "
    "over ranks. Shuffle and augment with a generator of their own that has a fixed seed, or "
    "switch that off."
)
_SAME_SHAPES = "Weights are compared only if they have the same shape."


@dataclass
class Confounder:
    what: str
    message: str
    advice: str
    lines: list[Line] = field(default_factory=list)


def other_weights(
    first: Recording, second: Recording, matching: Matching, update: int
) -> Confounder | None:
    """Only weights that appear in this update can be why it is the first to differ."""
    names = []
    for pair in matching.pairs:
        if first.weights[pair.first].first_update == update and not pair.starts_alike:
            names.append(f"`{pair.first}`")
    if names:
        total = count(len(matching.pairs), "weight")
        which = f"{len(names):,} of {total}, among them {listing(names, 2)}"
        return Confounder("weights", f"the runs start from other weights ({which})", _SAME_WEIGHTS)
    has_unmatched = matching.uncompared and not _is_rearranged(first, second, matching)
    if not matching.pairs or (update == 1 and has_unmatched):
        message = "each run has weights that match none of the other's"
        return Confounder("weights", message, f"{_SAME_SHAPES} {_SAME_WEIGHTS}")
    return None


def _is_rearranged(first: Recording, second: Recording, matching: Matching) -> bool:
    """Whether the unmatched weights hold the same values, as when three projections are fused."""
    in_first = sum(first.weights[name].squares for name in matching.only_in_first)
    in_second = sum(second.weights[name].squares for name in matching.only_in_second)
    return math.isclose(in_first, in_second, rel_tol=1e-4)


def unchecked_weights() -> Confounder:
    """For runs of one update. In longer ones, a wrong gradient shows in the other weights."""
    return Confounder(
        "weights", "each run trains weights that match none of the other's", _SAME_SHAPES
    )


def other_data(
    first: list[Op], second: list[Op], traces: tuple[Trace, Trace], precision: float
) -> Confounder | None:
    """Looks only at the given ops of each trace."""
    tolerance = max(_SAME_DATA, precision)
    in_first = _first_with_other_data(first, traces[1], tolerance)
    in_second = _first_with_other_data(second, traces[0], tolerance)
    if in_first is None or in_second is None:
        return None
    lines = [
        _line("first", in_first.place, _amount(in_first)),
        _line("second", in_second.place, _amount(in_second)),
    ]
    return Confounder("data", "the runs see other data", _SAME_EXAMPLES, lines)


def _first_with_other_data(ops: list[Op], other: Trace, tolerance: float) -> Op | None:
    inputs = _taking_data(ops)
    other_inputs = _taking_data(other.ops)
    if inputs and other_inputs and _is_same_data(_pooled(inputs), _pooled(other_inputs), tolerance):
        return None
    for op in inputs:
        if not any(_is_same_data(op, candidate, tolerance) for candidate in other_inputs):
            return op
    return None


def _taking_data(ops: list[Op]) -> list[Op]:
    return [op for op in ops if op.data]


def _data_of(op: Op) -> Summary:
    assert op.data is not None
    return op.data


def _pooled(inputs: list[Op]) -> Op:
    """One program may feed in at two lines what the other feeds in at one."""
    return Op("", inputs[0].place, data=sum(map(_data_of, inputs), Summary()))


def _is_same_data(first: Op, second: Op, tolerance: float) -> bool:
    first_data = _data_of(first)
    second_data = _data_of(second)
    if not (first.tokens and second.tokens):
        return agree(first_data, second_data, tolerance)
    buckets = list(zip(first.tokens, second.tokens, strict=True))
    differs_in_padding = sum(a != b for a, b in buckets) <= 1
    is_repeated = all(a * second_data.count == b * first_data.count for a, b in buckets)
    return differs_in_padding or is_repeated


def is_padded_otherwise(traces: tuple[Trace, Trace]) -> bool:
    """If so, the results at padded positions differ at every op, and mean nothing."""
    sizes = []
    for trace in traces:
        inputs = _taking_data(trace.ops)
        if not inputs:
            return False
        sizes.append(_data_of(inputs[0]).count)
    return min(sizes) != 0 and max(sizes) % min(sizes) != 0


def _amount(op: Op) -> str:
    data = _data_of(op)
    return f"{count(data.count, 'value')} that add up to {data.total:.6g}"


def masks(trace: Trace) -> list[Draw]:
    return [draw for draw in trace.draws if draw.values is None]


def other_draws(traces: tuple[Trace, Trace], precision: float) -> Confounder | None:
    """Dropout in only one run is no matter of chance: it is how the programs differ."""
    first, second = map(masks, traces)
    if first and second and _generator_states(first) != _generator_states(second):
        lines = _first_of_each(first, second)
        return Confounder("dropout", "the runs draw other dropout masks", _NO_DROPOUT, lines)
    first, second = map(_visible_draws, traces)
    if _are_same_draws(first, second, max(_SAME_DATA, precision)):
        return None
    lines = _first_of_each(first, second)
    return Confounder("randomness", "the runs draw other random numbers", _NO_NOISE, lines)


def _generator_states(draws: list[Draw]) -> list[int]:
    return sorted(draw.generator_states for draw in draws)


def _visible_draws(trace: Trace) -> list[Draw]:
    return [draw for draw in trace.draws if draw.values]


def _are_same_draws(first: list[Draw], second: list[Draw], tolerance: float) -> bool:
    first_sums = _by_place(first)
    second_sums = _by_place(second)
    if len(first_sums) != len(second_sums):
        return False
    return all(agree(a, b, tolerance) for a, b in zip(first_sums, second_sums, strict=True))


def compiled_draws(updates: tuple[Update, Update]) -> Confounder | None:
    """Compiled code draws other random numbers than the uncompiled run that was traced."""
    for side, update in zip(SIDES, updates, strict=True):
        if not update.changes_when_compiled or update.trace is None:
            continue
        dropouts = masks(update.trace)
        if dropouts:
            message = "torch.compile draws other dropout masks"
            return Confounder("dropout", message, _NO_DROPOUT, [_first_line(side, dropouts)])
        if update.trace.draws:
            message = "torch.compile draws other random numbers"
            lines = [_first_line(side, update.trace.draws)]
            return Confounder("randomness", message, _NO_NOISE, lines)
    return None


def _by_place(draws: list[Draw]) -> list[Summary]:
    sums: dict[tuple[SourceLine, str], Summary] = {}
    for draw in draws:
        key = draw.place, draw.name
        sums[key] = sums.get(key, Summary()) + (draw.values or Summary())
    return list(sums.values())


def _first_of_each(first: list[Draw], second: list[Draw]) -> list[Line]:
    lines = []
    for side, draws in zip(SIDES, (first, second), strict=True):
        if draws:
            lines.append(_first_line(side, draws))
    return lines


def _first_line(side: str, draws: list[Draw]) -> Line:
    return _line(side, draws[0].place, draws[0].name)


def _line(side: str, place: SourceLine, remark: str) -> Line:
    return Line(side, place.site, place.source, remark)
