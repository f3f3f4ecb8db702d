"""Groups of torch functions that the trace treats alike, by the name under which it sees them."""

_FILLS = ("zeros", "ones", "empty", "full", "rand", "randn", "randint")

TAKES_FORM_ONLY = frozenset(
    {f"{fill}_like" for fill in _FILLS} | {"new_zeros", "new_ones", "new_empty", "new_full", "new"}
)
"""The result has the shape or dtype of an operand, and none of its values."""
TAKES_FORM_OF_OTHERS = frozenset({"to", "type_as", "view_as", "expand_as", "reshape_as"})
"""The values come from the first operand alone."""
REPLACES_VALUES = frozenset({"copy_", "zero_", "fill_", "normal_", "uniform_"})
"""What the first operand held before is lost."""
BUILDS_FROM_DATA = frozenset(
    {"tensor", "as_tensor", "asarray", "new_tensor", "Tensor", "new", "scalar_tensor", "full"}
)
CONVERTS = frozenset({"item", "tolist", "numpy", "__float__", "__int__"})
"""The result is a Python number, a list or an array."""
DETACHES = frozenset({"detach", "detach_", "data"})
MEANS_CONSTANT = DETACHES | {"sign", "sgn"}
"""Whoever applies one of these to a gradient does not mean to differentiate it again."""
CLEARS = frozenset({"zero_", "fill_", "_foreach_zero_"})
SUBTRACTS = frozenset({"sub", "__sub__"})
ADDS_OR_SUBTRACTS = SUBTRACTS | {"add", "__add__"}
MAKES_NEW_VALUES = TAKES_FORM_ONLY | TAKES_FORM_OF_OTHERS | BUILDS_FROM_DATA | {"zeros"}
"""The result does not simply come from all the operands."""
