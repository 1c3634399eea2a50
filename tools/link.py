#!/usr/bin/env python3
"""The linker of the static binaries: Rust's own lld, with the functions that a node uses laid out together.

The kernel maps 64 KiB or more around each page that is touched, so functions that are scattered make nearly all of a
binary resident. Beside each stripped binary this leaves NAME.symbols, for profilers and for `./bench order`.
"""

import re
import subprocess
import sys
import tempfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

ORDER = Path(__file__).resolve().parents[1] / "packaging/function-order.txt"
# What a symbol has that changes from build to build: the hashes of crates and of legacy names, and LLVM's suffixes.
UNSTABLE = re.compile(r"\[[0-9a-f]+\]|::h[0-9a-f]{16}|(\.llvm)?\.\d+$")


class Function(NamedTuple):
    address: int
    symbol: str
    key: str  # a checksum of its name, which can be kilobytes long


def functions(files: Sequence[str]) -> Iterator[Function]:
    def listing(*options: str) -> list[str]:
        command = ["nm", "--defined-only", "--no-sort", "--quiet", *options, *files]
        return subprocess.check_output(command, text=True).splitlines()

    for mangled, readable in zip(listing(), listing("--demangle", "--no-recurse-limit"), strict=True):
        if found := re.match(r"([0-9a-f]+) [tTW] (.+)", mangled):
            name = UNSTABLE.sub("", readable[found.start(2):])
            yield Function(int(found[1], 16), found[2], f"{zlib.crc32(name.encode()):08x}")


def main(arguments: list[str]) -> None:
    rank = {key: place for place, key in enumerate(ORDER.read_text().splitlines())}
    inputs = [word for word in arguments if word.endswith(".o")]
    inputs += [str(library) for word in arguments if (library := Path(word, "libc.a")).is_file()]
    used = sorted((rank[function.key], function.symbol) for function in functions(inputs) if function.key in rank)
    output = Path(arguments[arguments.index("-o") + 1])
    with tempfile.NamedTemporaryFile("w") as order:
        print(*(symbol for _, symbol in used), sep="\n", file=order, flush=True)
        # rustc has put its lld on PATH.
        command = ["rust-lld", *arguments, "-z", "pack-relative-relocs",
                   f"--symbol-ordering-file={order.name}", "--no-warn-symbol-ordering"]
        subprocess.run(command, check=True)
        symbols = output.parent.with_name(output.name.rpartition("-")[0] + ".symbols")
        subprocess.run([*(word for word in command if word != "--strip-all"), "-o", symbols], check=True)


if __name__ == "__main__":
    main(sys.argv[1:])
