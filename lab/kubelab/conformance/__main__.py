"""./conformance: runs the chosen groups on the chosen agents, and fails if keelet does worse than the kubelet."""

import argparse
import shutil
import sys
from concurrent.futures import Executor, ThreadPoolExecutor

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
    parser.add_argument("--nodes", type=int, default=2, help="how many nodes run test/e2e_node at once (default: 2)")
    parser.add_argument("--list", action="store_true", help="name the groups")
    parser.add_argument("--list-images", action="store_true", help="name the images that the specs get")
    parser.add_argument("--report", action="store_true", help="print the last results, and run nothing")
    options = parser.parse_args()
    if unknown := set(options.groups) - set(GROUPS):
        parser.error(f"no such group: {', '.join(sorted(unknown))}; there are {', '.join(GROUPS)}")
    if min(options.jobs, options.nodes) < 1:
        parser.error("--jobs and --nodes must be at least 1")
    options.groups = options.groups or list(GROUPS)
    return options


def install(agent: str) -> None:
    """Specs look for a program and a process that are named `kubelet`."""
    (WORK / agent).mkdir()
    shutil.copy(AGENT if agent == "keelet" else REFERENCE, WORK / agent / "kubelet")


def run_group(cluster: Cluster, agent: str, name: str, options: argparse.Namespace, nodes: Executor) -> None:
    logs = results.directory(agent, name)
    shutil.rmtree(logs, ignore_errors=True)
    logs.mkdir(parents=True)
    print(f"Running {name} on {agent}. Its logs go to {logs}")
    arguments = (cluster, WORK / agent / "kubelet", GROUPS[name], options.focus, options.jobs, logs)
    outcomes = node_suite.run(*arguments, nodes) if GROUPS[name].files else cluster_suite.run(*arguments)
    results.save(agent, name, (results.load(agent, name) if options.focus else {}) | outcomes)


def run(options: argparse.Namespace) -> None:
    """The groups of test/e2e share the lab's control plane, and take turns. The others run beside them."""
    cluster = Cluster()
    if images.USE_STAND_INS:
        print("The images are stand-ins, made of agnhost and this machine's programs.")
    images.publish(cluster.registry)
    for agent in [options.agent] if options.agent else results.AGENTS:
        install(agent)
        with (ThreadPoolExecutor(options.nodes) as nodes, ThreadPoolExecutor(1) as in_turn,
              ThreadPoolExecutor(len(GROUPS)) as beside):
            runs = [(beside if GROUPS[name].files else in_turn).submit(run_group, cluster, agent, name, options, nodes)
                    for name in options.groups]
        for each in runs:
            each.result()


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
