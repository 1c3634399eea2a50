#!/usr/bin/env python3
"""Prints crates/plugins/src/pods_api/messages.txt: the protobuf field numbers of all that a Pod can hold.

    tools/pod_protobuf.py k8s.io/api/core/v1/types.go k8s.io/apimachinery/pkg/apis/meta/v1/types.go
"""

import re
import sys
from pathlib import Path

HEADER = """\
# The protobuf messages of a core/v1 Pod, as tools/pod_protobuf.py prints them for the newest release.
#
# A line is a message: its name, then each field as jsonName=number, with :Message unless it is a scalar. A list is
# written as its item, and a map as :{Value}. A field without a name has its own fields written in its place in JSON."""
# Their Go types encode themselves, and have no tags.
SPECIAL = {"Quantity": ["string=1"], "IntOrString": ["type=1", "intVal=2", "strVal=3"],
           "Time": ["seconds=1", "nanos=2"], "FieldsV1": ["raw=1"]}
MEMBER = re.compile(r'^\t(?:\w+ +)?(\S+) +`.*?json:"(\w*).*?protobuf:"\w+,(\d+)', re.MULTILINE)


def main(sources: list[str]) -> None:
    text = "".join(Path(source).read_text() for source in sources)
    structs = dict(re.findall(r"^type (\w+) struct \{\n(.*?)^\}", text, re.MULTILINE | re.DOTALL))
    aliases = dict(re.findall(r"^type (\w+) (map\S+)", text, re.MULTILINE))
    messages, pending = dict(SPECIAL), ["Pod"]
    while pending:
        if (message := pending.pop()) in messages:
            continue
        messages[message] = []
        for go_type, name, number in sorted(MEMBER.findall(structs[message]), key=lambda member: int(member[2])):
            go_type = aliases.get(go_type.lstrip("*"), go_type)
            item = re.split(r"\W", go_type)[-1]
            kind = item if item in structs or item in SPECIAL else ""
            pending += [kind] if kind else []
            kind = f"{{{kind}}}" if go_type.startswith("map") else kind
            messages[message].append(f"{name}={number}:{kind}".rstrip(":"))
    print(HEADER)
    for message, fields in sorted(messages.items()):
        print(message, *fields)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(sys.argv[1:])
