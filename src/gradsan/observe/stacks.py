"""From Python's frames to the user's stack.

A place is one instruction of one code object, as a number. It is cheap to make and to hash, so it
is the key of every cache here. Each entry keeps its code alive, or another could get the same id.
"""

from collections.abc import Iterator
from types import CodeType, FrameType

from gradsan._torch.functions import RELAY
from gradsan.model.site import Site, Stack
from gradsan.model.tables import bound_by_line
from gradsan.source import files, positions
from gradsan.source.ownership import is_plumbing, is_users

DEEPEST = 24
_MOST_CODES_PER_FILE = 64
_ENTRY_POINTS = (
    "torch.autograd",
    "torch.autograd.grad_mode",
    "torch._tensor",
    "torch.overrides",
    "torch.utils._contextlib",
    "torch.utils._device",
)
"""The modules that a call passes through when the user's own code makes it."""

users_files: dict[str, bool] = {}
"""Read for every node, where calling a function would cost too much."""
_sites: dict[tuple[int, int], tuple[Site, CodeType]] = {}
_callers: dict[tuple[int, ...], tuple[tuple[Stack, str | None], list[CodeType]]] = {}


def is_users_frame(frame: FrameType) -> bool:
    file = frame.f_code.co_filename
    if file not in users_files:
        # Generated code is named "<string>" too, but it is never the outermost frame.
        is_dash_c = file == "<string>" and frame.f_back is None
        users_files[file] = is_users(file) or is_dash_c
    return users_files[file] and frame.f_code.co_name != RELAY


def nearest_users(frame: FrameType | None) -> FrameType | None:
    while frame is not None:
        is_known_library = users_files.get(frame.f_code.co_filename) is False
        if not is_known_library and is_users_frame(frame):
            break
        frame = frame.f_back
    return frame


def site_at(code: CodeType, instruction: int) -> Site:
    key = (id(code), instruction)  # hashing a code object would read all of it
    known = _sites.get(key)
    if known is not None:
        return known[0]
    bound_by_line(_sites)
    _note_running(code)
    site = positions.site_of(code, max(instruction, 0))
    _sites[key] = (site, code)
    return site


def _note_running(code: CodeType) -> None:
    """The code is later compared with its file, to tell whether that was edited during the run."""
    running = files.running.setdefault(code.co_filename, [])
    if len(running) >= _MOST_CODES_PER_FILE or id(code) in map(id, running):
        return
    if not _was_rewritten_by_dynamo(code):
        running.append(code)


def _was_rewritten_by_dynamo(code: CodeType) -> bool:
    if code.co_name.startswith("torch_dynamo_resume"):
        return True
    # Dynamo adds globals with names such as __compiled_fn_1.
    return any(name.startswith("__") and name[-1].isalnum() for name in code.co_names)


def forget() -> None:
    """A new watch starts afresh: files may have been edited and reloaded since the last one."""
    _sites.clear()
    _callers.clear()
    files.forget()


def _outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def users_frames(frame: FrameType | None) -> list[FrameType]:
    """Innermost first."""
    frames = list(filter(is_users_frame, _outwards(frame)))
    if not frames:  # the whole program is an installed package
        frames = list(filter(_is_program_frame, _outwards(frame)))
    return frames[:DEEPEST]


def _is_program_frame(frame: FrameType) -> bool:
    module = frame.f_globals.get("__name__")
    if not module or is_plumbing(module):
        return False
    return frame.f_code.co_name != RELAY


def stack_of(frames: list[FrameType]) -> Stack:
    return tuple([site_at(frame.f_code, frame.f_lasti) for frame in frames])


def place_of(frame: FrameType) -> int:
    return (id(frame.f_code) << 16) + frame.f_lasti


def key_of(frame: FrameType | None) -> tuple[int, ...]:
    """The places of the frame and of all its callers."""
    key: list[int] = []
    while frame is not None:
        key.append((id(frame.f_code) << 16) + frame.f_lasti)  # as place_of()
        frame = frame.f_back
    return tuple(key)


def users_stack(frame: FrameType) -> Stack:
    return caller(frame)[0]


def caller(frame: FrameType) -> tuple[Stack, str | None]:
    """The user's stack, and the library that made the call for them, if one did."""
    key = key_of(frame)
    known = _callers.get(key)
    if known is not None:
        return known[0]
    bound_by_line(_callers)
    stack = stack_of(users_frames(frame))
    library = calling_library(frame)
    if library and frame.f_globals.get("__name__") == "torch.autograd":
        files.library_backwards.update(stack[:1])
    codes = [outer.f_code for outer in _outwards(frame)]
    _callers[key] = (stack, library), codes
    return stack, library


def calling_library(frame: FrameType | None) -> str | None:
    """The module between the user's code and PyTorch's backward() or grad(), if there is one."""
    for outer in _outwards(frame):
        if is_users_frame(outer):
            break
        module: str = outer.f_globals.get("__name__") or ""
        if module not in _ENTRY_POINTS and not module.startswith("gradsan."):
            return module
    return None
