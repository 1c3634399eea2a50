"""Where `lab/setup-conformance` has put things."""

import os
from pathlib import Path

from ..tools import KUBERNETES, TOOLS

HOME = TOOLS / "conformance"
PROGRAMS = Path(os.environ.get("KUBELAB_TEST_BINARIES") or HOME / (KUBERNETES or "") / "kubernetes/test/bin")
