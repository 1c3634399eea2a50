"""The samples of each figure, and the table that they make."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

from .rig import Rig

Summary = Callable[[list[float]], float]
# By figure and then by column. "spread" holds the quartiles of the agent's ratio to the reference.
Table = dict[str, dict[str, Any]]
WINDOW, SLICE = 60, 15  # seconds


class Results:
    def __init__(self) -> None:
        self.samples: dict[str, dict[str, list[float]]] = {}
        self.summaries: dict[str, Summary] = {}

    def add(self, figure: str, rig: Rig, value: float, summary: Summary = statistics.median) -> None:
        self.samples.setdefault(figure, {}).setdefault(rig.label, []).append(value)
        self.summaries[figure] = summary

    def add_memory(self, case: str, rigs: Sequence[Rig]) -> None:
        for rig in rigs:
            self.add(f"RSS, {case} (MiB)", rig, rig.mebibytes("VmRSS"))
            self.add(f"heap, {case} (MiB)", rig, rig.mebibytes("RssAnon"))

    def add_load(self, case: str, rigs: Sequence[Rig], each_slice: Callable[[Rig], object] = lambda rig: None) -> None:
        """The CPU of every agent and runtime over one and the same minute."""
        daemons = [(rig, daemon) for rig in rigs for daemon in ("agent", "runtime")]
        for _ in range(WINDOW // SLICE):
            began, before = time.time(), [rig.cpu(daemon) for rig, daemon in daemons]
            for rig in rigs:
                each_slice(rig)
            time.sleep(max(0, began + SLICE - time.time()))
            for (rig, daemon), used in zip(daemons, before, strict=True):
                millicores = 1000 * (rig.cpu(daemon) - used) / (time.time() - began)
                self.add(f"{daemon} CPU, {case} (millicores)", rig, millicores, statistics.mean)

    def table(self) -> Table:
        table: Table = {}
        for figure, columns in self.samples.items():
            table[figure] = {label: self.summaries[figure](samples) for label, samples in columns.items()}
            pairs = zip(columns.get("agent", []), columns.get("reference", []), strict=False)
            ratios = [ours / theirs for ours, theirs in pairs if theirs]
            if len(ratios) > 1 and self.summaries[figure] is not max:
                table[figure]["spread"] = statistics.quantiles(ratios, method="inclusive")[::2]
        return table


def line(figure: str, row: dict[str, Any]) -> str:
    text = f"{figure:64}" + "".join(f"{value:11.1f}" for label, value in row.items() if label != "spread")
    if "agent" in row and row.get("reference"):
        text += f"{row['agent'] / row['reference']:8.3f}"
    return text + ("  {:.3f} to {:.3f}".format(*row["spread"]) if "spread" in row else "")
