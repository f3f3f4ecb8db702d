"""Shows what an op saves for backward, in the installed PyTorch. Without a name, lists all ops."""

import difflib
import re

from gradsan.cli.parsing import Parser
from gradsan.launch.command import require_torch
from gradsan.model.errors import UsageError


def main(arguments: list[str]) -> int:
    parser = Parser("ops", __doc__)
    parser.add_argument(
        "name", metavar="NAME", nargs="?", help="such as mul, reshape, F.linear or nn.ReLU"
    )
    parser.add_argument(
        "--saves-nothing", action="store_true", help="list only the ops that save nothing"
    )
    options = parser.parse_args(arguments)
    require_torch()
    from gradsan.engine import ops

    if options.name is None:
        for op in filter(None, map(ops.lookup, ops.names())):
            if op.saves_nothing or not options.saves_nothing:
                print(op.name if options.saves_nothing else f"{op.name:32} {op.summary}")
        return 0
    name = _known_name(options.name, ops.names())
    found = ops.lookup(name)
    if found is None:
        raise UsageError(
            f"{name} gave no graph for the arguments that gradsan tried;"
            " try gradsan.plan() on your own call"
        )
    print(found)
    return 0


def _known_name(given: str, names: list[str]) -> str:
    """nn.BatchNorm2d, F.batch_norm and relu_ are all found, under the name of the function."""
    spellings = {name.replace("_", ""): name for name in names}
    plain = re.sub(r"backward\d*$|[_()]", "", given.rpartition(".")[2].lower())
    for spelling in (plain, re.sub(r"(loss|[123]d)$", "", plain)):
        if spelling in spellings:
            return spellings[spelling]
    close = difflib.get_close_matches(plain, spellings, n=5, cutoff=0.6)
    hint = "`gradsan ops` lists them"
    if close:
        hint = f"did you mean {', '.join(spellings[spelling] for spelling in close)}?"
    raise UsageError(f"no op named {given!r}; {hint}")
