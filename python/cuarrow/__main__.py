"""The `cuarrow` command, which also runs as `python -m cuarrow`."""

import os
import signal
import sys
from typing import NoReturn

from . import _native


def main() -> NoReturn:
    """Runs the command with this process's arguments, and exits with its code."""
    _start_as_a_native_program()
    # `demo` and `doctor` start the command again. `-m cuarrow` would look in the working directory first, and might find
    # other modules than this process did.
    source = f"import sys; sys.path[:] = {sys.path!a}; from cuarrow.__main__ import main; main()"
    sys.exit(_native.run_command(sys.argv[1:], [sys.executable, "-c", source]))


def _start_as_a_native_program() -> None:
    """Gives the process the signal handling and the standard streams that the command has when cargo builds it."""
    # Python's handler only notes the signal, for Python code that would not run until the command had ended.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    # If a standard stream were left closed, a socket or a file could get its number, and then its output.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


if __name__ == "__main__":
    main()
