"""Measures a node agent beside the reference kubelet: same run, same control plane, a fresh node each.

    ./bench [--only latency,density] [--json FILE] [--check]

The agents take turns, sample by sample. Where a figure is a median, so is its ratio: that of the samples' ratios,
whose quartiles follow it.
Times run from the API request to the watch event. `floor` rows are direct CRI calls, with no agent.
`./bench growth` looks for leaks instead, and `./bench scale` for costs that grow with the node or the cluster.
"""

import argparse
import json
import os
from pathlib import Path

from ..cluster import Cluster, Json
from ..tools import AGENT, REFERENCE, TOOLS
from . import api_load, plain_pods, real_pods
from .results import Results, line
from .rig import Rig
from .targets import Table, misses

PLAIN = (plain_pods.latency, plain_pods.burst, plain_pods.density, plain_pods.probes, plain_pods.churn,
         plain_pods.config)
REAL = (real_pods.realistic, real_pods.crowd, real_pods.reboot, real_pods.objects, real_pods.streams)
# The Services of `api` stay, so it is last.
PARTS = {part.__name__: part for part in (*PLAIN, *REAL, api_load.api)}
USUAL_KUBELET = TOOLS / "bin/kubelet"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("./bench", description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", default=",".join(PARTS), help=f"some of {', '.join(PARTS)}")
    parser.add_argument("--json", type=Path)
    parser.add_argument("--check", action="store_true", help="fail if a target is missed")
    parser.add_argument("--against", type=Path, help="an agent to take the reference's place, such as an older keelet")
    options = parser.parse_args()
    options.only = set(options.only.split(","))
    if unknown := options.only - set(PARTS):
        parser.error(f"--only: no part {', '.join(sorted(unknown))}; there are {', '.join(PARTS)}")
    if options.against and not options.against.is_file():
        parser.error(f"--against: {options.against} is not a file")
    if "density" in options.only:  # which also stands for starting and deleting its pods
        options.only.add("burst")
    return options


def uncache(program: Path) -> None:
    """How much of a program gets mapped depends on how it was written into the page cache. This is as after a boot."""
    with program.open("rb") as file:
        os.fsync(file)
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main() -> None:
    options = parse_arguments()
    agents = {"reference": options.against.absolute() if options.against else REFERENCE, "agent": AGENT}
    has_old_column = not options.against and REFERENCE != USUAL_KUBELET and USUAL_KUBELET.exists()
    for program in [*agents.values(), *[USUAL_KUBELET] * has_old_column]:
        uncache(program)
    cluster = Cluster()
    table: Table = {}
    print(f"{'':64}" + "".join(f"{label:>11}" for label in [*agents, *["1.34"] * has_old_column]) + f"{'ratio':>8}")
    for part in (part for name, part in PARTS.items() if name in options.only):
        config: Json = real_pods.CONFIG if part in REAL else {}
        columns = agents | ({"1.34": USUAL_KUBELET} if has_old_column and part in PLAIN else {})
        rigs, results = [Rig(cluster, label, agent, config) for label, agent in columns.items()], Results()
        part(rigs, results)
        for rig in rigs:
            rig.close()
        for figure, row in results.table().items():
            print(line(figure, row))
            table[figure] = row
        if options.json:
            options.json.write_text(json.dumps(table, indent=1))
    if options.check and (missed := misses(table)):
        raise SystemExit("\n".join([*missed, f"{len(missed)} targets missed"]))


if __name__ == "__main__":
    main()
