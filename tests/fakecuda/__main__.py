"""``python -m tests.fakecuda ARGS...`` runs ``python ARGS...`` on simulated cards."""

import os
import sys

from tests import fakecuda

if __name__ == "__main__":
    if reason := fakecuda.why_unavailable():
        sys.exit(reason)
    os.execve(sys.executable, [sys.executable, *sys.argv[1:]], fakecuda.environment())
