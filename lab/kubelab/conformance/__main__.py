"""./conformance: runs the chosen groups on the chosen agents, and fails if keelet does worse than the kubelet."""

import argparse
import shutil
import sys
from pathlib import Path

from ..cluster import Cluster
from ..tools import AGENT, REFERENCE, WORK
from . import cluster_suite, images, node_suite, results
from .groups import GROUPS


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="./conformance", description=__doc__)
    parser.add_argument("groups", nargs="*", metavar="GROUP", help="(default: all)")
    parser.add_argument("--agent", choices=results.AGENTS, help="(default: both)")
    parser.add_argument("--focus", default="", metavar="REGEX", help="only these specs; the others keep their results")
    parser.add_argument("--jobs", type=int, default=6, help="how many specs run side by side (default: 6)")
    parser.add_argument("--list", action="store_true", help="name the groups")
    parser.add_argument("--list-images", action="store_true", help="name the images that the specs get")
    parser.add_argument("--report", action="store_true", help="print the last results, and run nothing")
    options = parser.parse_args()
    if unknown := set(options.groups) - set(GROUPS):
        parser.error(f"no such group: {', '.join(sorted(unknown))}; there are {', '.join(GROUPS)}")
    if options.jobs < 1:
        parser.error("--jobs must be at least 1")
    options.groups = options.groups or list(GROUPS)
    return options


def installed(agent: str) -> Path:
    """Specs look for a program and a process that are named `kubelet`."""
    (WORK / agent).mkdir()
    return Path(shutil.copy(AGENT if agent == "keelet" else REFERENCE, WORK / agent / "kubelet"))


def run(options: argparse.Namespace) -> None:
    cluster = Cluster()
    if images.USE_STAND_INS:
        print("The images are stand-ins, made of agnhost and this machine's programs.")
    images.publish(cluster.registry)
    for agent in [options.agent] if options.agent else results.AGENTS:
        program = installed(agent)
        for name in options.groups:
            logs = results.directory(agent, name)
            shutil.rmtree(logs, ignore_errors=True)
            logs.mkdir(parents=True)
            print(f"Running {name} on {agent}. Its logs go to {logs}")
            suite = node_suite if GROUPS[name].files else cluster_suite
            outcomes = suite.run(cluster, program, GROUPS[name], options.focus, options.jobs, logs)
            results.save(agent, name, (results.load(agent, name) if options.focus else {}) | outcomes)


def report(groups: list[str]) -> bool:
    table, good = [f"{'group':18}{'keelet':50}kubelet"], True
    for name in groups:
        keelet, kubelet = (results.load(agent, name) for agent in results.AGENTS)
        lines, as_good = results.compare(keelet, kubelet, results.deliberate())
        good &= as_good
        for line in lines:
            print(f"{name}: {line}")
        table.append(f"{name:18}{results.score(keelet):50}{results.score(kubelet)}")
    print("", *table, sep="\n")
    return good


def main() -> None:
    options = parse()
    if options.list:
        print(*(f"{name:18}{group.about}" for name, group in GROUPS.items()), sep="\n")
    elif options.list_images:
        print(*images.wanted(), sep="\n")
    else:
        try:
            if not options.report:
                run(options)
        except RuntimeError as error:
            sys.exit(f"conformance: {error}")
        sys.exit(not report(options.groups))


main()
