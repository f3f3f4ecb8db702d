"""What the words of a page mean, for a reader who has not met them."""

import re

TERMS = {
    "graph": (
        "PyTorch's record of the ops that led to a tensor. backward() walks it to compute "
        "gradients."
    ),
    "node": (
        "One op in the graph. It works out the gradients of that op's inputs from the gradient of"
        " its result."
    ),
    "leaf": (
        "A tensor that requires grad and that no op made, such as a weight. Only leaves get a "
        ".grad."
    ),
    "parameter": "A leaf that is an nn.Parameter: a weight or a bias of a layer.",
    "save": (
        "A tensor that an op keeps from the forward pass, because its gradient needs it. "
        "backward() frees it."
    ),
    "shape": "The sizes of the box's result, in square brackets. [] is a single number.",
    "grad mode": (
        "Whether ops are recorded in a graph. torch.no_grad() and torch.inference_mode() switch "
        "it off."
    ),
    "retain_graph": (
        "Tells backward() to keep the saved tensors, so that the same graph can run again."
    ),
    "create_graph": (
        "Makes the backward pass record a graph of its own, so that its gradients can be "
        "differentiated."
    ),
}

_PRODUCT = "A matrix product, as `@` and matmul() make"
_PIECES = "Cuts a tensor into pieces, as split() and chunk() do."
_RESHAPE = "The same numbers in another shape, as view(), reshape() and flatten() give."
OPS = {
    "Add": "An addition: `a + b`.",
    "Addmm": "A matrix product plus a bias. It is what nn.Linear computes.",
    "AsStrided": (
        "A view of a tensor's memory. A view becomes one after it, or its base, is written to."
    ),
    "Attention": "scaled_dot_product_attention(), as one op.",
    "Baddbmm": "A batch of matrix products, plus a tensor.",
    "BatchNorm": "What nn.BatchNorm1d and its like compute.",
    "Bmm": f"{_PRODUCT}, for a batch of matrices.",
    "Cat": "Joins tensors along a dimension: torch.cat().",
    "Clamp": "Limits values to a range. No gradient passes where they are outside it.",
    "Clone": (
        "A copy, as clone() and contiguous() make. It stays joined to the graph of the original."
    ),
    "Convolution": "What nn.Conv1d, nn.Conv2d and their like compute.",
    "CopySlices": "A write into a part of a tensor, such as `x[0] = y`.",
    "Div": "A division: `a / b`.",
    "Embedding": "Looks up rows of a table, as nn.Embedding does.",
    "Expand": "Repeats a tensor along a dimension without copying it.",
    "Gather": "Picks elements by index: gather().",
    "Index": "Picks elements by a tensor of indices or a mask: `x[indices]`.",
    "IndexPut": "A write at a tensor of indices or a mask: `x[indices] = y`.",
    "LayerNorm": "What nn.LayerNorm computes.",
    "LinalgVectorNorm": "The length of a vector: norm().",
    "LogSoftmax": "The logarithm of a softmax. It is the first half of cross_entropy().",
    "LSTM": "One layer of nn.LSTM over the whole sequence, as one op.",
    "MaxPool2DWithIndices": "What nn.MaxPool2d computes. It remembers where each maximum was.",
    "Mean": "An average: mean().",
    "Mm": f"{_PRODUCT}, and nn.Linear without a bias.",
    "MseLoss": "The mean squared error: mse_loss().",
    "Mul": "A multiplication, element by element: `a * b`. Dropout on the CPU is one too.",
    "Mv": "The product of a matrix and a vector.",
    "NativeDropout": "Dropout. It remembers which elements it dropped.",
    "Neg": "A change of sign: `-a`.",
    "NllLoss": (
        "Picks the log-probability of each right class. It is the second half of cross_entropy()."
    ),
    "Permute": "The same numbers with their dimensions in another order.",
    "Pow": "A power: `a ** b`.",
    "Relu": "Sets negative values to zero, as nn.ReLU does.",
    "Rsub": "A subtraction from a number: `1 - a`.",
    "Select": "Picks one index of a dimension: `x[0]`.",
    "Slice": "Picks a range of a dimension: `x[1:3]`.",
    "Softmax": "Turns scores into shares that add up to one along a dimension.",
    "Split": _PIECES,
    "Squeeze": "Drops dimensions of size one.",
    "Stack": "Joins tensors along a new dimension: torch.stack().",
    "Sub": "A subtraction: `a - b`.",
    "Sum": "A total: sum().",
    "T": "The transpose of a matrix. nn.Linear takes that of its weight.",
    "ToCopy": "A copy in another dtype or on another device, as to(), float() and autocast make.",
    "Transpose": "The same numbers with two dimensions swapped.",
    "Unbind": "Takes a tensor apart along a dimension, as a loop over it does.",
    "UnsafeSplit": f"{_PIECES} PyTorch uses it inside its own layers; nothing is wrong.",
    "UnsafeView": f"{_RESHAPE} PyTorch uses it inside its own ops; nothing is wrong.",
    "Unsqueeze": "Adds a dimension of size one.",
    "View": _RESHAPE,
}
MEANINGS = TERMS | OPS

# "Save" and "leaves" are everyday verbs too, so they count only in the phrases that mean the term.
_SPELLINGS = {
    "graph": r"graphs?",
    "node": r"nodes?",
    "leaf": r"leaf|(?<=Only )leaves|(?<=only for )leaves",
    "save": (
        r"saves(?= its| one| an? )|saved(?= it for backward| tensors)"
        r"|(?<=graph )saved|(?<=what it )save[sd]"
    ),
    "grad mode": r"grad mode",
    "retain_graph": r"retain_graph",
    "create_graph": r"create_graph",
}
# At the start of a sentence, "Add" or "Select" is more likely a verb.
_OP = rf"(?:(?<=[a-z,:] )(?:{'|'.join(OPS)})|^(?:{'|'.join(OPS)})(?= saves| in | makes| is ))"


def find(words: str) -> list[tuple[int, int, str]]:
    """The start, end and entry of the first use of each term and op, in order, outside code."""
    prose = re.sub(r"`[^`]+`", lambda code: "`" * len(code[0]), words)
    spans = {}
    for term, spelling in _SPELLINGS.items():
        if match := re.search(rf"\b(?:{spelling})\b", prose):
            spans[term] = match.span()
    for match in re.finditer(rf"{_OP}\b", prose):
        spans.setdefault(match[0], match.span())
    return sorted((start, end, entry) for entry, (start, end) in spans.items())
