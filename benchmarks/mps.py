"""A private MPS daemon, so that ranks' kernels share the GPU instead of taking turns."""

import contextlib
import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

CONTROL = "nvidia-cuda-mps-control"


class Daemon:
    """Processes that start later are its clients while it runs, and bypass any MPS otherwise."""

    def __init__(self) -> None:
        self.running = False
        self._move()

    def _move(self) -> None:
        self.home = Path(tempfile.mkdtemp(prefix="mps"))
        os.environ["CUDA_MPS_PIPE_DIRECTORY"] = os.environ["CUDA_MPS_LOG_DIRECTORY"] = str(
            self.home
        )

    def start(self) -> None:
        if not self.running:
            quiet = subprocess.DEVNULL
            subprocess.run([CONTROL, "-d"], stdin=quiet, stdout=quiet, check=True, timeout=20)
            self.running = True

    def stop(self) -> None:
        if not self.running:
            return
        self.running = False
        try:
            subprocess.run([CONTROL], input=b"quit\n", timeout=15)
        except subprocess.TimeoutExpired:
            with contextlib.suppress(OSError, ValueError):
                os.kill(int((self.home / f"{CONTROL}.pid").read_text()), signal.SIGTERM)
        shutil.rmtree(self.home, ignore_errors=True)
        self._move()

    def close(self) -> None:
        self.stop()
        shutil.rmtree(self.home, ignore_errors=True)
