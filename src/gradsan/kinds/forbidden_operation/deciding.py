"""Which tensors a refused operation was given, and whether a write into a leaf is an update."""

from itertools import takewhile

from gradsan.model.failures import Refused, Suspect


def candidates(failure: Refused) -> list[Suspect]:
    operands = [suspect for suspect in failure.suspects if suspect.is_operand]
    return operands or [suspect for suspect in failure.suspects if suspect.is_loaded]


def likeliest_first(suspects: list[Suspect], spelling: str) -> list[Suspect]:
    """Every layer has a `weight`, so the names before the last one tell which a line means."""

    def likeness(suspect: Suspect) -> int:
        lengths = [_shared_ending(holder.variable, spelling) for holder in suspect.holders]
        return max(lengths, default=0)

    return sorted(suspects, key=likeness, reverse=True)


def _shared_ending(first: str, second: str) -> int:
    """2 for `self.table.weight` and `model.table.weight`."""
    pairs = zip(reversed(first.split(".")), reversed(second.split(".")), strict=False)
    return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))


def needs_new_tensor(failure: Refused) -> bool:
    """Whether the leaf that is written to is no weight, as in `results[i] = weight * x`."""
    if failure.refusal != "leaf":
        return False
    # The line may reach the leaf by a route that the search did not see, such as `parameters()`.
    leaves = candidates(failure) or failure.suspects
    return not leaves or not all(leaf.is_weight for leaf in leaves)
