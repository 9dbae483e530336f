"""Confines this process with Landlock and seccomp, then becomes the command. Needs no privilege or namespace.

Run as a script, without site-packages, so that it starts in milliseconds. A mechanism that the kernel
lacks is passed over here: `probe.py` finds out what really holds.
"""

import ctypes
import errno
import os
import stat
import struct
import sys

libc = ctypes.CDLL(None)

CREATE_RULESET, ADD_RULE, RESTRICT_SELF = 444, 445, 446
EXECUTE, WRITE_FILE, READ_FILE, READ_DIR, REFER, TRUNCATE = (1 << bit for bit in (0, 1, 2, 3, 13, 14))
MAKE_DEVICES = 1 << 6 | 1 << 11
FILE_RIGHTS = EXECUTE | WRITE_FILE | READ_FILE | TRUNCATE
GRANTS = {"r": EXECUTE | READ_FILE | READ_DIR, "w": ~MAKE_DEVICES, "l": READ_DIR, "m": REFER}
OWN_SOCKETS_AND_SIGNALS = 0b11
PR_SET_PDEATHSIG, PR_SET_SECCOMP, PR_SET_NO_NEW_PRIVS = 1, 22, 38
DAC_OVERRIDE = 1 << 1  # so that root still reads an environment that another user installed
AF_UNIX, SIGKILL = 1, 9

# Calls that reach other programs, or that store data where Landlock does not look: (x86-64, arm64).
REFUSED_CALLS = {
    "connect": (42, 203),
    "io_uring_setup": (425, 425),
    "truncate": (76, 45),
    "setxattr": (188, 5),
    "lsetxattr": (189, 6),
    "fsetxattr": (190, 7),
    "setxattrat": (463, 463),
    "shmget": (29, 194),
    "msgget": (68, 186),
    "mq_open": (240, 180),
    "add_key": (248, 217),
    "keyctl": (250, 219),
}
SOCKET_CALL = (41, 198)
ARCHITECTURES = {"x86_64": (0, 0xC000003E), "aarch64": (1, 0xC00000B7)}  # column above, and AUDIT_ARCH
LOAD, IF_EQUAL, IF_AT_LEAST, RETURN = 0x20, 0x15, 0x35, 0x06
ALLOW, FAIL_WITH = 0x7FFF0000, 0x50000

Instruction = tuple[int, int, int, int]  # code, steps to skip if true, if false, operand


def restrict_files(rules: list[str], reading_only: bool) -> None:
    """Each rule is a letter of GRANTS, then a path."""
    version = libc.syscall(CREATE_RULESET, None, ctypes.c_size_t(0), 1)
    if version < 1:
        return
    handled = (1 << min(12 + version, 15)) - 1  # versions 2 and 3 each add one right
    scoped = OWN_SOCKETS_AND_SIGNALS if version >= 6 else 0
    if reading_only:  # REFER is refused unless it is handled and granted
        handled, scoped = handled & (READ_FILE | REFER), 0
    ruleset = libc.syscall(CREATE_RULESET, struct.pack("QQQ", handled, 0, scoped), ctypes.c_size_t(24), 0)
    for rule in [*rules, "m/"]:
        try:
            opened = os.open(rule[1:], os.O_PATH)
        except OSError:
            continue
        possible = handled if stat.S_ISDIR(os.fstat(opened).st_mode) else handled & FILE_RIGHTS
        libc.syscall(ADD_RULE, ruleset, 1, struct.pack("=Qi", GRANTS[rule[0]] & possible, opened), 0)
        os.close(opened)
    libc.syscall(RESTRICT_SELF, ruleset, 0)


def filter_calls(program: list[Instruction]) -> None:
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in program))
    libc.prctl(PR_SET_SECCOMP, 2, struct.pack("HP", len(program), ctypes.addressof(code)), 0, 0)


def refuse_network() -> None:
    """Local sockets can still be made, as CUDA needs one, but they connect to nothing."""
    if os.uname().machine not in ARCHITECTURES:
        return
    column, architecture = ARCHITECTURES[os.uname().machine]
    refuse = (RETURN, 0, 0, FAIL_WITH | errno.EACCES)
    program = [(LOAD, 0, 0, 4), (IF_EQUAL, 1, 0, architecture), refuse]
    program += [(LOAD, 0, 0, 0), (IF_AT_LEAST, 0, 1, 2**30), refuse]  # the same calls under x32's numbers
    for numbers in REFUSED_CALLS.values():
        program += [(IF_EQUAL, 0, 1, numbers[column]), refuse]
    program += [(IF_EQUAL, 0, 3, SOCKET_CALL[column]), (LOAD, 0, 0, 16), (IF_EQUAL, 1, 0, AF_UNIX), refuse]
    filter_calls([*program, (RETURN, 0, 0, ALLOW)])


def drop_privileges() -> None:
    kept = DAC_OVERRIDE if os.geteuid() == 0 else 0
    for mask in (kept, 0):  # a container may have withheld even that
        if libc.capset(struct.pack("Ii", 0x20080522, 0), struct.pack("6I", mask, mask, 0, 0, 0, 0)) == 0:
            return


def main(mode: str, *words: str) -> None:
    rules, command, reading_only = words[: words.index("--")], words[words.index("--") + 1 :], mode == "reading"
    libc.prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    libc.prctl(PR_SET_PDEATHSIG, SIGKILL, 0, 0, 0)  # in case the warden itself is killed
    restrict_files(list(rules), reading_only)
    if not reading_only:
        drop_privileges()
        refuse_network()
    os.execvp(command[0], command)


if __name__ == "__main__":
    main(*sys.argv[1:])
