"""Shows the manual page of a kind of finding, or lists the kinds."""

from gradsan.cli.parsing import Parser
from gradsan.kinds import registry


def main(arguments: list[str]) -> int:
    parser = Parser("explain", __doc__)
    parser.add_argument("kind", metavar="KIND", nargs="?")
    kind = parser.parse_args(arguments).kind
    if kind is None:
        for name in registry.installed():
            print(f"{name:20} {registry.manual(name).splitlines()[0].partition(': ')[2]}")
    else:
        registry.checked([kind])
        print(registry.manual(kind), end="")
    return 0
