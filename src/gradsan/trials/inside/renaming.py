"""An overlay mounted without privileges refuses to rename a folder that was there before it."""

import errno
import os
import shutil
from collections.abc import Callable
from typing import Any

from gradsan.trials.inside.rebinding import rebind


def rename_folders_by_copying() -> None:
    rebind(os, {"rename": _lenient(os.rename), "replace": _lenient(os.replace)})


def _lenient(rename: Callable[..., None]) -> Callable[..., None]:
    def rename_or_copy(src: Any, dst: Any, **options: Any) -> None:
        try:
            rename(src, dst, **options)
        except OSError as error:
            if error.errno != errno.EXDEV or options:
                raise
            if os.path.isdir(src):
                shutil.copytree(src, dst, symlinks=True, dirs_exist_ok=True)
                shutil.rmtree(src)
            else:
                shutil.copy2(src, dst)
                os.unlink(src)

    return rename_or_copy
