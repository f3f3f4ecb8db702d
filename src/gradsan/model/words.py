"""Numbers and lists as they are written in sentences."""

from collections.abc import Iterable


def count(number: int, noun: str, plural: str | None = None) -> str:
    if number != 1:
        noun = plural or f"{noun}s"
    return f"{number:,} {noun}"


def size(amount: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if amount < 1024:
            return f"{amount:.0f} {unit}" if unit == "B" else f"{amount:.1f} {unit}"
        amount /= 1024
    return f"{amount:.1f} GiB"


def listing(items: Iterable[str], most: int = 3) -> str:
    unique = list(dict.fromkeys(items))
    if len(unique) > most:
        unique[most:] = [f"{len(unique) - most} more"]
    return " and ".join(filter(None, [", ".join(unique[:-1]), *unique[-1:]]))


def quoted(names: list[str], otherwise: str = "a value") -> str:
    return f"`{names[0]}`" if names else otherwise


def dimensions(shape: Iterable[int] | None) -> str:
    return "?" if shape is None else f"[{', '.join(map(str, shape))}]"


_KERNELS = {
    "MkldnnRnnLayer": "LSTM",
    "CudnnRnn": "RNN",
    "MiopenRnn": "RNN",
    "CudnnBatchNorm": "BatchNorm",
    "NativeBatchNorm": "BatchNorm",
    "NativeLayerNorm": "LayerNorm",
    "NativeGroupNorm": "GroupNorm",
}


def op_name(op: str) -> str:
    """What a user calls an op that PyTorch names after its kernel."""
    return "Attention" if op.startswith("ScaledDotProduct") else _KERNELS.get(op, op)
