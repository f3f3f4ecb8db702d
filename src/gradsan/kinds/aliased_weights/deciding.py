"""Whether a state was kept as a copy, or as a view of the live weights."""

from gradsan.model.history import History
from gradsan.model.probed import LiveStateUsed, SelfAverage


def was_meant_as_copy(state: LiveStateUsed) -> bool:
    """Someone who wants a view takes it once, and has no reason to load it back."""
    return state.use == "loaded back" or state.times_taken > 1


def does_harm(average: SelfAverage, history: History) -> bool:
    """A model and its average may share a frozen part, which has nothing to trail."""
    is_trained = history.ledger.last("filled", [average.leaf]) > 0
    return is_trained or not average.keeps_values
