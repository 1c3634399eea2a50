#!/usr/bin/env python3
"""Prints the CycloneDX bill of materials of the static keelet and keeletctl.

    tools/bill_of_materials.py x86_64-unknown-linux-musl
"""

import json
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent


def run(*argv: str) -> str:
    return subprocess.run(argv, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout


def library(name: str, version: str, licence: str) -> dict[str, object]:
    # Old crates write "MIT/Apache-2.0".
    component: dict[str, object] = {"type": "library", "name": name,
                                    "licenses": [{"expression": " OR ".join(map(str.strip, licence.split("/")))}]}
    return component | ({"version": version} if version else {})


def main(target: str) -> None:
    tree = run("cargo", "tree", "--locked", f"--target={target}", "--package=keelet", "--package=keeletctl",
               "--edges=normal,no-proc-macro", "--prefix=none", "--format={p}|{l}|")
    linked = set(re.findall(r"^(\S+) v([^\s|]+)[^|]*\|([^|]*)\|", tree, re.MULTILINE))
    locked = re.findall(r'name = "(.+)"\nversion = "(.+)"\nsource = .+\nchecksum = "(.+)"',
                        (ROOT / "Cargo.lock").read_text())
    checksums = {(name, version): checksum for name, version, checksum in locked}
    crates = [library(name, version, licence) | {"purl": f"pkg:cargo/{name}@{version.replace('+', '%2B')}",
                                                 "hashes": [{"alg": "SHA-256", "content": checksums[name, version]}]}
              for name, version, licence in sorted(linked) if (name, version) in checksums]
    rust = run("rustc", "--version").split()[1]
    toolchain = [library("rust-std", rust, "MIT OR Apache-2.0"), library("musl", "", "MIT")]
    [keelet] = (library(*crate) | {"type": "application"} for crate in linked if crate[0] == "keelet")
    print(json.dumps({"bomFormat": "CycloneDX", "specVersion": "1.5", "version": 1, "metadata": {"component": keelet},
                      "components": crates + toolchain}, indent=1))


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
