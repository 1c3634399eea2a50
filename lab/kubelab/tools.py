"""Where the lab's programs and scratch files are, and how to wait for things."""

import os
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

TOOLS = Path(os.environ["KUBELAB_TOOLS"])
WORK = Path(os.environ["KUBELAB_DIR"])
BIN = Path(os.environ["KUBELAB_BIN"])
# The version of the control plane and the reference, if it is not the usual one. keelet is set to it too.
KUBERNETES = os.environ.get("KUBELAB_KUBERNETES")
RELEASE = (KUBERNETES or "1.34.3").rsplit(".", 1)[0]
REFERENCE = BIN / "kubelet"
AGENT = Path(os.environ.get("KUBELAB_AGENT") or REFERENCE)
# How many times slower than a usual machine this one is. Every wait is stretched by it.
SLOWNESS = float(os.environ.get("KUBELAB_SLOWNESS", "1"))
HUB = "10.99.0.1"  # the control plane's address, inside the lab's own network namespace

T = TypeVar("T")


def sh(script: str, stdin: str | None = None) -> str:
    done = subprocess.run(["bash", "-ec", script], input=stdin, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{script}\nexit {done.returncode}: {done.stderr}")
    return done.stdout


def until(check: Callable[[], T], what: str, timeout: float = 60, every: float = 0.2) -> T:
    """Returns the first truthy value of `check`. A missing key or file counts as 'not yet'."""
    deadline = time.monotonic() + timeout * SLOWNESS
    while True:
        last: object
        try:
            if last := check():
                return last
        except (LookupError, OSError) as error:
            last = error
        if time.monotonic() > deadline:
            raise AssertionError(f"not within {timeout} s: {what} (last: {last!r})")
        time.sleep(every)


def stays(check: Callable[[], object], what: str, seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        assert check(), f"did not hold for {seconds} s: {what}"
        time.sleep(0.2)
