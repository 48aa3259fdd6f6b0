"""The `polygemm` command."""

import signal
import sys

from ._native import run_command


def main() -> int:
    """Runs the command with this process's arguments, and returns its exit status."""
    # Python's own handler would put Ctrl-C off until the command has ended.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    return run_command([sys.executable, "-m", "polygemm"], sys.argv[1:])


if __name__ == "__main__":
    sys.exit(main())
