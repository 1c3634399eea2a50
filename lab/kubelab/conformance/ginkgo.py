"""Tells a Ginkgo suite which specs to run, and reads how they went."""

import json
from pathlib import Path

from .groups import UNSAFE
from .programs import PROGRAMS
from .results import Outcome, Outcomes


def command(program: str, labels: str, focus: str, procs: int, report: Path, *options: str) -> list[str]:
    """The program runs in its own directory. Its arguments may follow."""
    return [f"{PROGRAMS}/ginkgo", f"--label-filter={labels}", f"--focus={focus or '.'}", f"--skip={'|'.join(UNSAFE)}",
            f"--procs={procs}", f"--output-dir={report.parent}", f"--json-report={report.name}", "--flake-attempts=2",
            "--timeout=6h", "--seed=1", "--no-color", "--silence-skips", "-v", *options, program, "--"]


def outcomes(report: Path) -> Outcomes:
    """Leaves out the specs that were not chosen."""
    if not report.exists():
        raise RuntimeError(f"the suite ended without a report: see {report.with_suffix('.log')}")
    found: Outcomes = {}
    for spec in json.loads(report.read_text())[0]["SpecReports"]:
        message = spec.get("Failure", {}).get("Message", "")
        if spec["LeafNodeType"] != "It":
            if spec["LeafNodeType"].endswith("BeforeSuite") and spec["State"] != "passed":
                raise RuntimeError(f"the suite could not start: {message}\nsee {report.with_suffix('.log')}")
            continue
        name = " ".join(" ".join([*(spec["ContainerHierarchyTexts"] or []), spec["LeafNodeText"]]).split())
        if spec["State"] == "passed":
            found[name] = Outcome("passed" if spec["NumAttempts"] == 1 else "flaked")
        elif spec["State"] not in ("skipped", "pending"):
            found[name] = Outcome("failed", message)
        elif message:
            found[name] = Outcome("skipped", message)
    return found
