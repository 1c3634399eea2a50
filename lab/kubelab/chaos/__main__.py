"""./chaos: plays one seed on each node, and says which promise broke if one did."""

import argparse
import random
import sys
import time
import traceback
from concurrent.futures import ThreadPoolExecutor

from ..cluster import Cluster
from .run import Run


def play(run: Run, deadline: float) -> bool:
    began = time.monotonic()
    try:
        run.play(lambda: time.monotonic() < deadline)
        verdict = "kept every promise"
    except AssertionError as error:
        verdict = f"BROKEN\n{error}\n{run.evidence()}"
    except Exception:
        verdict = f"could not be played\n{traceback.format_exc()}"
    print(f"seed {run.seed} on {run.rig.node.name}, {run.rounds} rounds in {(time.monotonic() - began) / 60:.1f} min: "
          f"{verdict}")
    return verdict == "kept every promise"


def main() -> None:
    parser = argparse.ArgumentParser(prog="./chaos", description=__doc__)
    parser.add_argument("--seed", type=int, default=random.randrange(10**6), help="the first node's (default: random)")
    parser.add_argument("--minutes", type=float, default=10, help="after this, no new round begins (default: 10)")
    parser.add_argument("--nodes", type=int, default=1, help="how many play at once, on the next seeds (default: 1)")
    options = parser.parse_args()
    if options.nodes < 1 or options.minutes <= 0:
        parser.error("--nodes and --minutes must be more than 0")

    cluster = Cluster()
    runs = [Run(cluster, options.seed + offset) for offset in range(options.nodes)]
    deadline = time.monotonic() + options.minutes * 60
    with ThreadPoolExecutor(options.nodes) as pool:
        passed = list(pool.map(lambda run: play(run, deadline), runs))
    for run in runs:
        run.close()
    sys.exit(not all(passed))


main()
