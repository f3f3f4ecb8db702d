"""What the name of an op tells about it."""

_DROPPING = ("dropout", "attention", "lstm", "gru", "rnn_")
_DRAWING = ("rand", "bernoulli", "normal", "uniform_", "exponential_", "multinomial")
TAKING_ONLY_A_FORM = (
    "empty_like",
    "zeros_like",
    "ones_like",
    "full_like",
    "new_empty",
    "new_zeros",
    "new_ones",
)
GATHERS = ("all_gather", "all_gather_into_tensor", "all_reduce", "__setitem__")
"""Ops that give no result, and write into their first argument."""
_IN_PLACE_OPERATORS = ("__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__")
_UNSCALING = "_amp_foreach_non_finite_check_and_unscale_"
_HARMLESS_WRITES = ("zero_", "_foreach_zero_", "detach_", "requires_grad_", _UNSCALING)


def may_drop_out(name: str) -> bool:
    return any(word in name for word in _DROPPING)


def draws_random_numbers(name: str) -> bool:
    return name.lstrip("_").startswith(_DRAWING)


def writes_in_place(name: str) -> bool:
    if name in _IN_PLACE_OPERATORS or name in GATHERS:
        return True
    return name.endswith("_") and not name.endswith("__") and name not in _HARMLESS_WRITES
