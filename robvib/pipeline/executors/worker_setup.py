"""Configures a new worker process. It must not import PyTorch, which reads the environment."""

import os
import signal


def initialize_worker() -> None:
    # Idle OpenMP threads would spin on another worker's core, and fewer would change the rounding.
    os.putenv("OMP_WAIT_POLICY", "PASSIVE")
    # Ctrl-C reaches the whole process group, and the parent then sends SIGTERM to each worker.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
