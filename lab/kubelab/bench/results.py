"""The samples of each figure, and the table that they make."""

import statistics
import time
from collections.abc import Callable, Sequence

from .rig import Rig
from .targets import Row, Table

Summary = Callable[[list[float]], float]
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

    def compare_with_floor(self, step: str) -> None:
        """Adds a figure in which the floor takes the reference's place."""
        floor, agent = (self.samples[f"{figure}, median (ms)"]["agent"] for figure in (f"{step} floor", step))
        self.samples[f"{step} over its floor"] = {"reference": floor, "agent": agent}
        self.summaries[f"{step} over its floor"] = statistics.median

    def table(self) -> Table:
        return {figure: self._row(figure) for figure in self.samples}

    def _row(self, figure: str) -> Row:
        columns, summary = self.samples[figure], self.summaries[figure]
        row: Row = {label: summary(samples) for label, samples in columns.items()}
        ratios = [ours / theirs for ours, theirs in zip(columns["agent"], columns["reference"], strict=True) if theirs]
        # Samples that were taken together share the machine's load and the relist's phase, which so cancel out.
        if summary is statistics.median and ratios:
            row["ratio"] = statistics.median(ratios)
        elif row["reference"]:
            row["ratio"] = row["agent"] / row["reference"]
        if len(ratios) > 1 and summary is not max:
            row["spread"] = statistics.quantiles(ratios, method="inclusive")[::2]
        return row


def line(figure: str, row: Row) -> str:
    text = f"{figure:64}" + "".join(f"{row[label]:11.1f}" for label in row if label not in ("ratio", "spread"))
    text += f"{row['ratio']:8.3f}" if "ratio" in row else ""
    return text + ("  {:.3f} to {:.3f}".format(*row["spread"]) if "spread" in row else "")
