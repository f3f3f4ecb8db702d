"""What makes gradients differ though neither program is wrong: other weights, other data, other random numbers."""

import math
from dataclasses import dataclass, field

from gradsan.compare.judging.matching import Matching
from gradsan.compare.judging.summaries import agree
from gradsan.model.comparison import SIDES, Line
from gradsan.model.recording import Draw, Op, Place, Recording, Summary, Trace, Update
from gradsan.model.words import count, listing

_SAME_DATA = 1e-4
_NO_DROPOUT = "--no-dropout switches dropout off in both."
_NO_NOISE = "Draw them for the whole batch, before it is split and outside compiled code, or switch this noise off."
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
    new = [pair for pair in matching.pairs if first.weights[pair.first].first_update == update]
    names = [pair.first for pair in new if not pair.starts_alike]
    advice = (
        "Give both the same starting weights: call torch.manual_seed(0) just before the model is built, "
        "or load one checkpoint in both. Layers that are built in another order draw other numbers."
    )
    if names:
        which = f"{len(names):,} of {count(len(matching.pairs), 'weight')}, among them {listing(_quoted(names), 2)}"
        return Confounder("weights", f"the runs start from other weights ({which})", advice)
    own = sum(first.weights[name].squares for name in matching.only_in_first)
    other = sum(second.weights[name].squares for name in matching.only_in_second)
    is_rearranged = math.isclose(
        own, other, rel_tol=1e-4
    )  # as when three projections are fused into one
    if not matching.pairs or (update == 1 and matching.uncompared and not is_rearranged):
        return Confounder(
            "weights",
            "each run has weights that match none of the other's",
            f"{_SAME_SHAPES} {advice}",
        )
    return None


def unchecked_weights() -> Confounder:
    """After a single update. Later, a wrong gradient of such a weight shows in the others."""
    return Confounder(
        "weights", "each run trains weights that match none of the other's", _SAME_SHAPES
    )


def other_data(
    first: list[Op], second: list[Op], traces: tuple[Trace, Trace], precision: float
) -> Confounder | None:
    """Only the given ops of each trace are in doubt."""
    tolerance = max(_SAME_DATA, precision)
    own = _first_with_other_data(first, traces[1], tolerance)
    other = _first_with_other_data(second, traces[0], tolerance)
    if own is None or other is None:
        return None
    advice = (
        "Each update must get the same examples in both runs, however they are split into parts or over ranks. "
        "Shuffle and augment with a generator of their own that has a fixed seed, or switch that off."
    )
    lines = [
        _line(side, op.place, _amount(op)) for side, op in zip(SIDES, (own, other), strict=True)
    ]
    return Confounder("data", "the runs see other data", advice, lines)


def _first_with_other_data(ops: list[Op], other: Trace, tolerance: float) -> Op | None:
    inputs = [one for one in other.ops if one.data]
    pooled = _pooled(inputs)
    own_pooled = _pooled([op for op in ops if op.data])
    if own_pooled and pooled and _is_same_data(own_pooled, pooled, tolerance):
        return None
    unmatched = (
        op for op in ops if op.data and not any(_is_same_data(op, one, tolerance) for one in inputs)
    )
    return next(unmatched, None)


def _pooled(ops: list[Op]) -> Op | None:
    """One program may feed in at two lines what the other feeds in at one."""
    if not ops:
        return None
    return Op("", ops[0].place, data=sum((op.data for op in ops if op.data), Summary()))


def _is_same_data(own: Op, other: Op, tolerance: float) -> bool:
    assert own.data is not None and other.data is not None
    if not (own.tokens and other.tokens):
        return agree(own.data, other.data, tolerance)
    pairs = list(zip(own.tokens, other.tokens, strict=True))
    differs_in_padding = sum(a != b for a, b in pairs) <= 1
    is_repeated = all(a * other.data.count == b * own.data.count for a, b in pairs)
    return differs_in_padding or is_repeated


def is_padded_otherwise(traces: tuple[Trace, Trace]) -> bool:
    """The results at padded positions then differ at every op, and mean nothing."""
    own, other = (next((op.data for op in trace.ops if op.data), None) for trace in traces)
    if own is None or other is None or not (own.count and other.count):
        return False
    return max(own.count, other.count) % min(own.count, other.count) != 0


def _amount(op: Op) -> str:
    assert op.data is not None
    return f"{count(op.data.count, 'value')} that add up to {op.data.total:.6g}"


def masks(trace: Trace) -> list[Draw]:
    return [draw for draw in trace.draws if draw.values is None]


def other_draws(traces: tuple[Trace, Trace], precision: float) -> Confounder | None:
    """Dropout in only one run is no matter of chance: it is how the programs differ."""
    dropouts = list(map(masks, traces))
    own, other = (sorted(draw.generator_states for draw in draws) for draws in dropouts)
    if own and other and own != other:
        return Confounder(
            "dropout", "the runs draw other dropout masks", _NO_DROPOUT, _first_of_each(dropouts)
        )
    drawn = [[draw for draw in trace.draws if draw.values] for trace in traces]
    ours, theirs = map(_by_place, drawn)
    tolerance = max(_SAME_DATA, precision)
    if len(ours) == len(theirs) and all(
        agree(a, b, tolerance) for a, b in zip(ours, theirs, strict=True)
    ):
        return None
    return Confounder(
        "randomness", "the runs draw other random numbers", _NO_NOISE, _first_of_each(drawn)
    )


def compiled_draws(updates: tuple[Update, Update]) -> Confounder | None:
    """The trace is of an uncompiled run. Compiled code draws its random numbers in a way of its own."""
    for side, update in zip(SIDES, updates, strict=True):
        if update.changes_when_compiled and update.trace and update.trace.draws:
            draw = (masks(update.trace) or update.trace.draws)[0]
            lines = [_line(side, draw.place, draw.name)]
            if draw.values is None:
                return Confounder(
                    "dropout", "torch.compile draws other dropout masks", _NO_DROPOUT, lines
                )
            return Confounder(
                "randomness", "torch.compile draws other random numbers", _NO_NOISE, lines
            )
    return None


def _by_place(draws: list[Draw]) -> list[Summary]:
    sums: dict[tuple[Place, str], Summary] = {}
    for draw in draws:
        key = draw.place, draw.name
        sums[key] = sums.get(key, Summary()) + (draw.values or Summary())
    return list(sums.values())


def _first_of_each(draws: list[list[Draw]]) -> list[Line]:
    return [
        _line(side, own[0].place, own[0].name)
        for side, own in zip(SIDES, draws, strict=True)
        if own
    ]


def _line(side: str, place: Place, remark: str) -> Line:
    return Line(side, place.site, place.source, remark)


def _quoted(names: list[str]) -> list[str]:
    return [f"`{name}`" for name in names]
