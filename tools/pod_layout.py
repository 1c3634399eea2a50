#!/usr/bin/env python3
"""Compares crates/static-pods/src/layout.txt with the internal Pod type of one Kubernetes release.

    tools/pod_layout.py 1.36 PATH_TO_KUBERNETES

It prints each struct whose fields, types or order differ, as the release has it, and then fails.
"""

import re
import sys
from pathlib import Path

TABLE = Path(__file__).parent.parent / "crates/static-pods/src/layout.txt"
TYPES = {"": "pkg/apis/core/types.go", "v1.": "staging/src/k8s.io/apimachinery/pkg/apis/meta/v1/types.go"}


def upstream(source: Path) -> dict[str, list[str]]:
    """Each struct's members as Field:type."""
    structs = {}
    for package, path in TYPES.items():
        text = re.sub(r"//.*|`.*`", "", (source / path).read_text().replace("metav1.", "v1."))
        for name, body in re.findall(r"^type (\w+) struct \{\n(.*?)^\}", text, re.MULTILINE | re.DOTALL):
            members = [line.split() for line in body.splitlines() if line.strip()]
            structs[package + name] = [
                words[0].split(".")[-1] + ":" + re.sub(r"^([*\[\]]*)(?=[A-Z])", rf"\g<1>{package}", words[-1])
                for words in members]
    return structs


def listed(release: str) -> dict[str, list[str]]:
    structs: dict[str, list[str]] = {}
    for name, *members in (line.split() for line in TABLE.read_text().splitlines() if not line.startswith("#")):
        structs[name] = []
        for member in members:
            member, _, releases = member.partition("@")
            first, last = releases.split("..") if ".." in releases else (releases, releases)
            if not member.startswith("=") and first <= release <= (last or release):
                structs[name].append(re.sub(r"=.*:", ":", member))
    return structs


def main(release: str, source: Path) -> int:
    theirs = upstream(source)
    differing = [name for name, members in listed(release).items() if name in theirs and members != theirs[name]]
    for name in differing:
        print(name, *theirs[name])
    return 1 if differing else 0


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    sys.exit(main(sys.argv[1], Path(sys.argv[2])))
