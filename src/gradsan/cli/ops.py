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
    spellings = {name.replace("_", ""): name for name in ops.names()}
    # nn.BatchNorm2d, F.batch_norm and relu_ all have an entry, under the name of the function.
    plain = re.sub(r"backward\d*$|[_()]", "", options.name.rpartition(".")[2].lower())
    name = spellings.get(plain) or spellings.get(re.sub(r"(loss|[123]d)$", "", plain))
    if name is None:
        close = [
            spellings[match]
            for match in difflib.get_close_matches(plain, spellings, n=5, cutoff=0.6)
        ]
        raise UsageError(
            f"no op named {options.name!r}; "
            + (f"did you mean {', '.join(close)}?" if close else "`gradsan ops` lists them")
        )
    if (found := ops.lookup(name)) is None:
        raise UsageError(
            f"{name} gave no graph for the arguments that gradsan tried; try gradsan.plan() on your own call"
        )
    print(found)
    return 0
