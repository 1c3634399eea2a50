#!/usr/bin/env python3
"""Writes one release's column of crates/config/src/gates.txt from that release's Kubernetes source.

    tools/gates.py 1.36 PATH_TO_KUBERNETES

If the table is right, it is left unchanged. A release that is not yet in the table gets a new column.
"""

import re
import sys
from pathlib import Path

TABLE = Path(__file__).parent.parent / "crates/config/src/gates.txt"
PUBLISHED = "test/compatibility_lifecycle/reference/versioned_feature_list.yaml"
# The kubelet also takes the gates of these two libraries, which the published list leaves out.
LIBRARIES = ["staging/src/k8s.io/client-go/features/known_features.go",
             "staging/src/k8s.io/component-base/logs/api/v1/kube_features.go"]
NODE_CODE = ["cmd/kubelet", "pkg/credentialprovider", "pkg/kubelet", "pkg/probe", "pkg/volume"]


def code(stage: str, default: str) -> str:
    letter = {"Alpha": "a", "Beta": "b"}.get(stage, "g")
    return letter.upper() if default == "true" else letter


def names_by_constant(source: Path) -> dict[str, str]:
    """The published list and the code use Go constants, a few of which differ from the gate's name."""
    text = (source / "pkg/features/kube_features.go").read_text()
    return dict(re.findall(r'(\w+) +featuregate\.Feature = "(\w+)"', text))


def gates(source: Path, minor: int) -> dict[str, str]:
    """The code of each gate. A gate's history is in order, and may reach into the next release."""
    found, names = {}, names_by_constant(source)
    for entry in (source / PUBLISHED).read_text().split("\n- name: ")[1:]:
        constant = entry.split()[0]
        for default, stage, since in re.findall(r'default: (\w+).*?preRelease: (\w+).*?"1\.(\d+)', entry, re.DOTALL):
            if int(since) <= minor:
                found[names.get(constant, constant)] = code(stage, default)
    for library in LIBRARIES:
        for name, history in re.findall(r"^\t+(\w+): +(\{Default.*|\{\n(?:\t+\{Version.*\n)+)",
                                        (source / library).read_text(), re.MULTILINE):
            default, stage = re.findall(r"Default: (\w+), PreRelease: (?:featuregate\.)?(\w+)", history)[-1]
            found[name] = code(stage, default)
    return found


def read_by_the_node(source: Path) -> set[str]:
    files = (file for directory in NODE_CODE for file in (source / directory).rglob("*.go"))
    texts = (file.read_text() for file in files if not re.search(r"(_test|_windows)\.go$", file.name))
    constants = {constant for text in texts for constant in re.findall(r"[fF]eatures\.([A-Z]\w+)", text)}
    names = names_by_constant(source)
    return {names.get(constant, constant) for constant in constants}


def main(release: str, source: Path) -> None:
    comment, table = TABLE.read_text().split("\n= ")
    heading, *rows = (line.split() for line in table.splitlines())
    columns = {name: dict(zip(heading, cells, strict=False)) for name, *cells in rows}
    of_node = {name for name, *cells in rows if cells[-1] == "node"} | read_by_the_node(source)
    found = gates(source, int(release.removeprefix("1.")))
    for name in columns.keys() | found.keys():
        columns.setdefault(name, {})[release] = found.get(name, "-")
    releases = sorted({*heading, release})
    lines = [f"{comment}\n= {' '.join(releases)}"]
    for name, cells in sorted(columns.items()):
        mark = ["node"] if name in of_node else []
        lines.append(" ".join([name, *(cells.get(each, "-") for each in releases), *mark]))
    TABLE.write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(sys.argv[1], Path(sys.argv[2]))
