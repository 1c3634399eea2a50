#!/usr/bin/env python3
"""Runs an amd64 program, and appends the key of each function to a file when it is first called.

    first_calls.py FILE PROGRAM [ARGUMENT...]

Each function begins with a breakpoint, which is taken out when it is hit. SIGUSR1 puts them all back, and appends
an empty line.
"""

import ctypes
import os
import signal
import sys
from pathlib import Path

from link import functions

TRACEME, PEEKUSER, POKEUSER, CONT, DETACH, SETOPTIONS = 0, 3, 6, 7, 17, 0x4200
# A thread or a child has the same breakpoints until it calls exec. All end with the tracer.
OPTIONS = 0x2 | 0x4 | 0x8 | 0x10 | 0x100000
EVENT_EXEC, ALL_CHILDREN = 4, 0x40000000
RIP, BREAKPOINT = 16 * 8, b"\xcc"

ptrace = ctypes.CDLL(None).ptrace
ptrace.argtypes, ptrace.restype = [ctypes.c_long] * 4, ctypes.c_long


def swap_byte(task: int, address: int, byte: bytes) -> bytes:
    with open(f"/proc/{task}/mem", "r+b", buffering=0) as memory:
        before = os.pread(memory.fileno(), 1, address)
        os.pwrite(memory.fileno(), byte, address)
    return before


def main(output: str, program: str, *arguments: str) -> None:
    keys = {function.address: function.key for function in sorted(functions([program]))}
    if not (pid := os.fork()):
        ptrace(TRACEME, 0, 0, 0)
        os.execv(program, [program, *arguments])
    os.wait()
    ptrace(SETOPTIONS, pid, 0, OPTIONS)
    base = int(Path(f"/proc/{pid}/maps").read_text().partition("-")[0], 16)
    original = {address: swap_byte(pid, base + address, BREAKPOINT) for address in keys}
    ptrace(CONT, pid, 0, 0)
    with open(output, "ab", buffering=0) as calls:

        def begin_again(*_: object) -> None:
            calls.write(b"\n")
            for address in keys:
                swap_byte(pid, base + address, BREAKPOINT)

        signal.signal(signal.SIGUSR1, begin_again)
        while True:
            task, status = os.waitpid(-1, ALL_CHILDREN)
            if not os.WIFSTOPPED(status):
                if task == pid:
                    return
                continue
            number, event = os.WSTOPSIG(status), status >> 16
            if number == signal.SIGTRAP and not event:
                address = ptrace(PEEKUSER, task, RIP, 0) - 1 - base
                swap_byte(task, base + address, original[address])
                ptrace(POKEUSER, task, RIP, base + address)
                calls.write(f"{keys[address]}\n".encode())
            passed_on = 0 if number in (signal.SIGTRAP, signal.SIGSTOP) else number
            ptrace(DETACH if event == EVENT_EXEC else CONT, task, 0, passed_on)


if __name__ == "__main__":
    main(*sys.argv[1:])
