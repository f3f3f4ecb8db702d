"""Telling the user's files from libraries."""

import os
import site
import sys
import sysconfig
from contextlib import suppress
from functools import cache
from itertools import filterfalse
from pathlib import Path, PurePath

_GRADSAN = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
_PACKAGE_FOLDERS = ("site-packages", "dist-packages")
_INTERACTIVE = ("<stdin>", "<ipython-input", "<python-input", "<console>", "<doctest")
_library_modules: set[str] = set()
"""By name. PyTorch alone loads a thousand, so each is looked at only once."""


@cache
def _library_roots() -> tuple[str, ...]:
    roots = {
        _GRADSAN,
        sysconfig.get_path("stdlib"),
        sysconfig.get_path("scripts"),
        os.path.dirname(os.__file__),
    }
    roots.update(getattr(sys.modules.get("torch"), "__path__", ()))
    roots.update(filter(None, [site.USER_SITE, os.environ.get("TORCHINDUCTOR_CACHE_DIR")]))
    return tuple(os.path.join(root, "") for root in roots)


@cache
def is_users(file: str) -> bool:
    if file.startswith("<"):
        return file.startswith(_INTERACTIVE)
    parts = PurePath(file).parts
    if any(part in _PACKAGE_FOLDERS or part.startswith("torchinductor_") for part in parts):
        return False
    return not (file.startswith(_library_roots()) or _is_installed(file))


def _is_installed(file: str) -> bool:
    """`pip install --target` puts packages into any folder, which may hold the user's files too."""
    for entry in list(sys.path):
        # The entry may be no path or not above the file, and the working directory may be gone.
        with suppress(TypeError, ValueError, OSError):
            folder = os.path.abspath(entry)
            if PurePath(file).relative_to(folder).as_posix() in _installed_modules(folder):
                return True
    return False


@cache
def _installed_modules(folder: str) -> frozenset[str]:
    """The Python files that installers have listed in the folder's *.dist-info."""
    modules = set()
    with suppress(OSError):
        for record in Path(folder).glob("*.dist-info/RECORD"):
            for row in record.read_text("utf-8", "replace").splitlines():
                file = row.partition(",")[0]
                if file.endswith(".py"):
                    modules.add(file)
    return frozenset(modules)


def is_plumbing(module: str) -> bool:
    """Whether a module can never be the user's program, even if that program is installed."""
    package = module.partition(".")[0]
    return package in ("torch", "gradsan") or package in sys.stdlib_module_names


def users_modules() -> dict[str, dict[str, object]]:
    """The globals of the user's loaded modules, by name."""
    namespaces = {}
    for name in filterfalse(_library_modules.__contains__, list(sys.modules)):
        module = sys.modules.get(name)
        # A lazy module loads on any ordinary access, even that of isinstance().
        if not issubclass(type(module), type(sys)):
            continue
        namespace = object.__getattribute__(module, "__dict__")
        file = namespace.get("__file__")
        if name == "__main__" or (type(file) is str and os.path.isabs(file) and is_users(file)):
            namespaces[name] = namespace
        elif type(file) is str:
            _library_modules.add(name)
    return namespaces
