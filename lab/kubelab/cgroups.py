"""Each node's cgroups, kept below the caller's own so that the caller's limits still apply."""

import os
import time
from pathlib import Path

from .tools import WORK

MOUNT = Path("/sys/fs/cgroup")
V2 = (MOUNT / "cgroup.controllers").exists()


def hierarchies() -> dict[str, Path]:
    """The lab's directory in each hierarchy, by the hierarchy's mount name. On cgroup v2 the only name is empty."""
    if V2:
        return {"": Path(os.environ["KUBELAB_CGROUP"], WORK.name)}
    found = {}
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, own = line.split(":", 2)
        name = controllers.removeprefix("name=") or "unified"
        if (MOUNT / name / "cgroup.procs").exists():
            found[name] = MOUNT / name / own.lstrip("/") / WORK.name
    if "memory" not in found:
        raise SystemExit(f"the lab needs the memory controller, and {MOUNT} has none")
    return found


def create(node: str) -> list[str]:
    """Makes a node's cgroups. Returns the start of a command that runs in them, in a cgroup namespace of its own."""
    for name, lab in hierarchies().items():
        for directory in (lab, lab / node):
            directory.mkdir(exist_ok=True)
            if V2:
                offered = (directory.parent / "cgroup.controllers").read_text().split()
                (directory.parent / "cgroup.subtree_control").write_text(" ".join(f"+{each}" for each in offered))
            elif name == "cpuset":
                for setting in ("cpuset.cpus", "cpuset.mems"):
                    (directory / setting).write_text((directory.parent / setting).read_text())
                (directory / "cgroup.clone_children").write_text("1")
    # On v2, a cgroup with processes in it cannot share out its controllers.
    return [*_joining(node), "unshare", "--cgroup", *(_joining(f"{node}/init.scope") if V2 else [])]


def visit(node: str) -> list[str]:
    """The start of a command that enters a node. On v2, it could not move into the node's cgroups once inside."""
    return _joining(f"{node}/lab/visitors") if V2 else []


def _joining(cgroup: str) -> list[str]:
    directories = [lab / cgroup for lab in hierarchies().values()]
    join = "".join(f"[ -d '{each}' ] || mkdir -p '{each}'; echo $$ >'{each}/cgroup.procs'\n" for each in directories)
    return ["sh", "-ec", join + 'exec "$@"', "join"]


def remove(node: str = "") -> None:
    """Removes a node's cgroups, or all of the lab's, once their processes have died."""
    roots = [lab / node for lab in hierarchies().values()]
    for _ in range(300):
        for root in roots:
            for directory, _, files in os.walk(root, topdown=False):
                try:
                    if "freezer.state" in files:
                        Path(directory, "freezer.state").write_text("THAWED")
                    os.rmdir(directory)
                except OSError:
                    pass
        if not any(root.exists() for root in roots):
            return
        time.sleep(0.1)
    raise RuntimeError(f"cgroups still in use: {[root for root in roots if root.exists()]}")


if __name__ == "__main__":
    remove()
