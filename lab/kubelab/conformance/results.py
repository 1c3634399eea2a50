"""The last outcome of each spec on each agent, and what they add up to."""

import json
import os
from pathlib import Path
from typing import Literal, NamedTuple

AGENTS = ("keelet", "kubelet")
DIFFERENCES = Path(__file__).parents[3] / "e2e/conformance-differences.txt"


class Outcome(NamedTuple):
    state: Literal["passed", "flaked", "failed", "skipped"]  # a spec that flaked passed on its second try
    message: str = ""

    @property
    def passed(self) -> bool:
        return self.state in ("passed", "flaked")


Outcomes = dict[str, Outcome]  # by the spec's full name


def directory(agent: str, group: str) -> Path:
    return Path(os.environ["KUBELAB_RESULTS"], agent, group)


def load(agent: str, group: str) -> Outcomes:
    path = directory(agent, group).with_suffix(".json")
    return {name: Outcome(*row) for name, row in json.loads(path.read_text()).items()} if path.exists() else {}


def save(agent: str, group: str, outcomes: Outcomes) -> None:
    directory(agent, group).with_suffix(".json").write_text(json.dumps(outcomes, indent=1, sort_keys=True))


def score(outcomes: Outcomes) -> str:
    states = [outcome.state for outcome in outcomes.values()]
    if not states:
        return "not run"
    flaked, skipped = states.count("flaked"), states.count("skipped")
    notes = [f"{count} {what}" for count, what in ((flaked, "on a second try"), (skipped, "more skipped")) if count]
    text = f"{states.count('passed') + flaked} of {len(states) - skipped}"
    return f"{text} ({', '.join(notes)})" if notes else text


def deliberate() -> dict[str, str]:
    """Part of a spec's name, and why keelet fails it on purpose."""
    rows = [line.partition(" | ") for line in DIFFERENCES.read_text().splitlines() if line and line[0] != "#"]
    return {part: reason for part, _, reason in rows}


def compare(keelet: Outcomes, kubelet: Outcomes, excused: dict[str, str]) -> tuple[list[str], bool]:
    """A line for each spec that failed or differs, and whether keelet is as good as the kubelet.

    A failure of keelet's counts against it unless it is deliberate, or the kubelet is known to do no better.
    """
    lines, good = [], True
    for name in sorted(keelet.keys() | kubelet.keys()):
        ours, theirs = keelet.get(name), kubelet.get(name)
        reason = next((reason for part, reason in excused.items() if part in name), None)
        if ours is None or ours.passed:
            if theirs and theirs.state == "failed":
                lines.append(f"the kubelet fails{', keelet passes' if ours else ''}: {name}")
        elif theirs and not theirs.passed:
            if ours.state == "failed":
                lines.append(f"neither passes: {name}\n    {_summary(ours)}")
        elif reason:
            lines.append(f"deliberate: {name}\n    {reason}")
        elif theirs or ours.state == "failed":
            lines.append(f"KEELET {ours.state.upper()}: {name}\n    {_summary(ours)}")
            good = False
    return lines, good


def _summary(outcome: Outcome) -> str:
    return "".join(filter(str.isprintable, " ".join(outcome.message.split())))[:300]
