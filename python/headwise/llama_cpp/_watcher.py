"""Says why, if a program ends before Headwise has had a word to say in it.

The library cannot do that itself: it runs nothing until it is called, and a program may end without running its exit
handlers. The watcher is a process beside the program, which ends at the library's first line.
"""

import os
import secrets
import socket
import sys
from contextlib import suppress
from pathlib import Path

SETTING = "HEADWISE_GGML_LAUNCHER"


def _is_running(process: int) -> bool:
    with suppress(OSError):
        return Path(f"/proc/{process}/stat").read_bytes().rpartition(b")")[2].split()[0] != b"Z"
    return False


def _watch(program: int, listener: socket.socket, message: str) -> None:
    os.setsid()  # Ctrl-C is for the program.
    # Whoever waits for the end of the program's pipes must not wait for the watcher.
    os.closerange(0, 2)
    os.closerange(3, listener.fileno())
    os.closerange(listener.fileno() + 1, os.sysconf("SC_OPEN_MAX"))
    is_running = True
    while is_running:
        is_running = _is_running(program)
        listener.settimeout(0.02 if is_running else 0)
        with suppress(TimeoutError, BlockingIOError):
            listener.recv(1)
            return
    print(message, file=sys.stderr, flush=True)


def start(message: str) -> dict[str, str]:
    """Watches this process, which is about to become the program. Returns what to add to its environment."""
    name, program = f"headwise-{secrets.token_hex(8)}", os.getpid()
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as listener:
        listener.bind(f"\0{name}")
        # Forked twice, so that the program has no child that it does not know of.
        if (child := os.fork()) == 0:
            try:
                if os.fork() == 0:
                    _watch(program, listener, message)
            finally:
                os._exit(0)
        os.waitpid(child, 0)
    return {SETTING: name}
