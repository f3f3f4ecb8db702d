"""The numbers of the system calls that the filter knows, on each processor."""

import platform

_PROCESSORS = ("x86_64", "aarch64")
_AUDIT_CODES = (0xC000003E, 0xC00000B7)
NUMBERS: dict[str, tuple[int, int | None]] = {
    "bind": (49, 200),
    "chmod": (90, None),
    "chown": (92, None),
    "connect": (42, 203),
    "creat": (85, None),
    "fchmod": (91, 52),
    "fchmodat": (268, 53),
    "fchown": (93, 55),
    "fchownat": (260, 54),
    "fremovexattr": (199, 16),
    "fsetxattr": (190, 7),
    "futimesat": (261, None),
    "io_uring_enter": (426, 426),
    "kill": (62, 129),
    "lchown": (94, None),
    "link": (86, None),
    "linkat": (265, 37),
    "lremovexattr": (198, 15),
    "lsetxattr": (189, 6),
    "mkdir": (83, None),
    "mkdirat": (258, 34),
    "mknod": (133, None),
    "mknodat": (259, 33),
    "mmap": (9, 222),
    "msgget": (68, 186),
    "open": (2, None),
    "openat": (257, 56),
    "openat2": (437, 437),
    "pidfd_send_signal": (424, 424),
    "removexattr": (197, 14),
    "rename": (82, None),
    "renameat": (264, 38),
    "renameat2": (316, 276),
    "rmdir": (84, None),
    "seccomp": (317, 277),
    "semget": (64, 190),
    "sendmmsg": (307, 269),
    "sendmsg": (46, 211),
    "sendto": (44, 206),
    "setxattr": (188, 5),
    "shmget": (29, 194),
    "socket": (41, 198),
    "symlink": (88, None),
    "symlinkat": (266, 36),
    "truncate": (76, 45),
    "unlink": (87, None),
    "unlinkat": (263, 35),
    "utime": (132, None),
    "utimensat": (280, 88),
    "utimes": (235, None),
}
FIRST_UNKNOWN = 452
"""From Linux 6.6 on, new calls change files in ways that the filter does not know."""


def audit_code() -> int:
    return _AUDIT_CODES[_column()]


def numbers() -> dict[str, int]:
    """The calls that this processor has."""
    column = _column()
    available = {}
    for name, row in NUMBERS.items():
        number = row[column]
        if number is not None:
            available[name] = number
    return available


def _column() -> int:
    if platform.machine() not in _PROCESSORS:
        raise OSError(f"the system calls of {platform.machine()} are not known")
    return _PROCESSORS.index(platform.machine())
