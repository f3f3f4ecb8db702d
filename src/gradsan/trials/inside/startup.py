"""Prepares each Python process of a trial, before the program's first line."""

import random
from types import ModuleType
from typing import Any

from gradsan.imports import after_import
from gradsan.trials.inside import edited_files, moved_modules
from gradsan.trials.inside.lookups import note_failures


def prepare(given: dict[str, Any]) -> None:
    replacements = given.get("trial", {}).get("replacements")
    if replacements:
        edited_files.install(replacements)
    for original, copy in given.get("moved", {}).items():
        moved_modules.install(original, copy)
    if given["lookups"]:
        note_failures(given["lookups"])
    if given["shadow"]:
        from gradsan.trials.inside import redirection

        redirection.install(**given["shadow"])
    else:
        from gradsan.trials.inside import renaming

        renaming.rename_folders_by_copying()
    _seed()


def _seed() -> None:
    """So that two runs of a program that sets no seed can be compared."""

    def seed_numpy(numpy_random: ModuleType) -> None:
        numpy_random.seed(0)
        make = numpy_random.default_rng
        seeds = random.Random(0)

        def default_rng(seed: object = None) -> object:
            return make(seeds.getrandbits(64) if seed is None else seed)

        vars(numpy_random)["default_rng"] = default_rng

    random.seed(0)
    after_import("numpy.random", seed_numpy)
    after_import("torch", lambda torch: torch.manual_seed(0))
