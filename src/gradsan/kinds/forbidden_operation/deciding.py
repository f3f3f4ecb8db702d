"""Which tensors a refused operation was given, and whether a write into a leaf is an update."""

from gradsan.model.failures import Refused, Suspect


def candidates(failure: Refused) -> list[Suspect]:
    operands = [suspect for suspect in failure.suspects if suspect.is_operand]
    return operands or [suspect for suspect in failure.suspects if suspect.is_loaded]


def needs_new_tensor(failure: Refused) -> bool:
    """Whether the leaf that is written to is no weight, as in `results[i] = weight * x`."""
    if failure.refusal != "leaf":
        return False
    # The line may reach the leaf by a route that the search did not see, such as `parameters()`.
    leaves = candidates(failure) or failure.suspects
    return not leaves or not all(leaf.is_weight for leaf in leaves)
