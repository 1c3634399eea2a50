"""Tells a Ginkgo suite which specs to run, and reads how they went."""

import json
from pathlib import Path

from ..cluster import Json
from .groups import UNSAFE
from .programs import PROGRAMS
from .results import Outcome, Outcomes


class NotStarted(RuntimeError):
    """The suite failed before its first spec."""


def command(program: str, labels: str, focus: str, procs: int, report: Path, *options: str) -> list[str]:
    """The program runs in its own directory. Its arguments may follow."""
    return [f"{PROGRAMS}/ginkgo", f"--label-filter={labels}", f"--focus={focus or '.'}", f"--skip={'|'.join(UNSAFE)}",
            f"--procs={procs}", f"--output-dir={report.parent}", f"--json-report={report.name}", "--flake-attempts=2",
            "--timeout=6h", "--seed=1", "--no-color", "--silence-skips", "-v", *options, program, "--"]


def blocks(report: Path) -> list[str]:
    """Where each outermost block of the chosen specs begins, as `--focus-file` takes it. A dry run's report will do."""
    chosen = [spec for spec in _specs(report) if spec["LeafNodeType"] == "It" and spec["State"] == "passed"]
    places = [spec["ContainerHierarchyLocations"][0] for spec in chosen]
    return sorted({f"/{Path(place['FileName']).name}:{place['LineNumber']}" for place in places})


def _specs(report: Path) -> list[Json]:
    if not report.exists():
        raise RuntimeError(f"the suite ended without a report: see {report.with_suffix('.log')}")
    specs: list[Json] = json.loads(report.read_text())[0]["SpecReports"]
    return specs


def outcomes(report: Path) -> Outcomes:
    """Leaves out the specs that were not chosen."""
    found: Outcomes = {}
    for spec in _specs(report):
        message = spec.get("Failure", {}).get("Message", "")
        if spec["LeafNodeType"] != "It":
            if spec["LeafNodeType"].endswith("BeforeSuite") and spec["State"] != "passed":
                raise NotStarted(f"the suite could not start: {message}\nsee {report.with_suffix('.log')}")
            continue
        name = " ".join(" ".join([*(spec["ContainerHierarchyTexts"] or []), spec["LeafNodeText"]]).split())
        if spec["State"] == "passed":
            found[name] = Outcome("passed" if spec["NumAttempts"] == 1 else "flaked")
        elif spec["State"] not in ("skipped", "pending"):
            found[name] = Outcome("failed", message)
        elif message:
            found[name] = Outcome("skipped", message)
    return found
