"""The [tool.gradsan] table of pyproject.toml."""

import sys
from dataclasses import dataclass
from pathlib import Path

from gradsan.model.errors import UsageError


@dataclass
class Config:
    ignore: frozenset[str] = frozenset()
    strict: bool = False
    nan: bool = False
    trace: bool = False
    verify: bool = False
    eager: bool = False


def kinds(names: list[str]) -> frozenset[str]:
    if not names:  # as in most runs, which then start without loading the kinds twice
        return frozenset()
    from gradsan.kinds import registry

    return registry.checked(names)


def load(*starts: Path) -> Config:
    """From the nearest file that has the table, looking upwards from each start in turn."""
    folders: list[Path] = []
    for start in starts:
        folders += [start.absolute(), *start.absolute().parents]
    for folder in folders:
        path = folder / "pyproject.toml"
        try:
            data = path.read_bytes()
        except OSError:
            continue
        if b"gradsan" not in data.replace(b"\0", b""):
            continue  # its faults are none of gradsan's business
        if sys.version_info >= (3, 11):
            import tomllib
        else:
            import tomli as tomllib

        try:
            tools = tomllib.loads(data.decode("utf-8-sig")).get("tool", {})
            if isinstance(tools, dict) and "gradsan" in tools:
                return _parse(tools["gradsan"])
        except ValueError as error:
            raise UsageError(f"{path}: {error}") from None
    return Config()


def _parse(table: object) -> Config:
    if not isinstance(table, dict):
        raise UsageError("tool.gradsan must be a table")
    for key, value in table.items():
        if key not in ("ignore", "strict", "nan", "trace", "verify", "eager"):
            settings = "ignore, strict, nan, trace, verify and eager"
            raise UsageError(f"[tool.gradsan] has no setting {key!r}: the settings are {settings}")
        if key == "ignore" and not isinstance(value, list):
            form = 'a list of kinds, such as ["needless-retain"]'
            raise UsageError(f"[tool.gradsan] ignore must be {form}")
        if key != "ignore" and not isinstance(value, bool):
            raise UsageError(f"[tool.gradsan] {key} must be true or false")
    return Config(kinds(table.pop("ignore", [])), **table)
