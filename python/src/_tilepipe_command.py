"""Starts the wheel's `tilepipe` command. It is outside the package, which would import PyTorch."""

import os
import signal
import sys
from pathlib import Path


def main() -> None:
    # Python ignores these two, and the command would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execv(Path(__file__).parent / "tilepipe" / "bin" / "tilepipe", ["tilepipe", *sys.argv[1:]])
