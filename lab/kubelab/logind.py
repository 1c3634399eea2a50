"""A stand-in for systemd-logind on a systemd node's own D-Bus. It announces a shutdown and powers nothing off."""

import os
import select
import socket
import struct
import threading
from itertools import count
from typing import Any

from .node import Node

NAME, OBJECT, MANAGER = "org.freedesktop.login1", "/org/freedesktop/login1", "org.freedesktop.login1.Manager"
CALL, RETURN, ERROR, SIGNAL = 1, 2, 3, 4
PATH, INTERFACE, MEMBER, ERROR_NAME, REPLY_TO, DESTINATION, SENDER, SIGNATURE, FDS = range(1, 10)
HEADER_TYPES = " osssussgu"
NUMBERS = {"y": "<B", "b": "<I", "u": "<I", "h": "<I", "t": "<Q"}


class Logind:
    def __init__(self, node: Node) -> None:
        self.locks: list[int] = []
        self.properties = {"InhibitDelayMaxUSec": ("t", 600_000_000), "PreparingForShutdown": ("b", False)}
        self.serials = count(1)
        self.bus = socket.socket(socket.AF_UNIX)
        self.bus.connect(str(node.path("/run/dbus/system_bus_socket")))
        self.incoming = self.bus.makefile("rb")
        for line in (b"\0AUTH EXTERNAL 30", b"NEGOTIATE_UNIX_FD"):
            self.bus.sendall(line + b"\r\n")
            assert self.incoming.readline().startswith((b"OK", b"AGREE"))
        self.bus.sendall(b"BEGIN\r\n")
        bus = {PATH: "/org/freedesktop/DBus", INTERFACE: "org.freedesktop.DBus", DESTINATION: "org.freedesktop.DBus"}
        self._send(CALL, {**bus, MEMBER: "Hello"})
        self._send(CALL, {**bus, MEMBER: "RequestName"}, "su", _pack("su", NAME, 0))
        while self._receive()[1].get(REPLY_TO) != 2:
            pass
        threading.Thread(target=self._serve, daemon=True).start()

    def inhibited(self) -> bool:
        """Whether some process holds a lock that delays shutdown."""
        return len(select.select(self.locks, [], [], 0)[0]) < len(self.locks)

    def announce(self, shutting_down: bool) -> None:
        self.properties["PreparingForShutdown"] = ("b", shutting_down)
        header = {PATH: OBJECT, INTERFACE: MANAGER, MEMBER: "PrepareForShutdown"}
        self._send(SIGNAL, header, "b", _pack("b", shutting_down))

    def _serve(self) -> None:
        while self.incoming.peek(1):
            kind, header, arguments = self._receive()
            if kind == CALL:
                self._answer(header[MEMBER], arguments, {REPLY_TO: header["serial"], DESTINATION: header[SENDER]})

    def _answer(self, member: str, arguments: list[Any], reply: dict[int, Any]) -> None:
        if member == "Inhibit" and "shutdown" in arguments[0].split(":") and arguments[3] == "delay":
            ours, theirs = os.pipe()
            self._send(RETURN, {**reply, FDS: 1}, "h", _pack("h", 0), (theirs,))
            os.close(theirs)
            self.locks.append(ours)
        elif member == "Get" and arguments[1] in self.properties:
            self._send(RETURN, reply, "v", _pack("v", self.properties[arguments[1]]))
        elif member == "GetAll":
            entries = _pack("(sv" * len(self.properties), *(part for item in self.properties.items() for part in item))
            self._send(RETURN, reply, "a{sv}", _pack("u(", len(entries)) + entries)
        else:
            self._send(ERROR, {**reply, ERROR_NAME: "org.freedesktop.DBus.Error.UnknownMethod"})

    def _send(self, kind: int, header: dict[int, Any], types: str = "", body: bytes = b"",
              fds: tuple[int, ...] = ()) -> None:
        header = {**header, SIGNATURE: types}
        fields = _pack("(yv" * len(header), *(part for code, value in header.items()
                                              for part in (code, (HEADER_TYPES[code], value))))
        start = struct.pack("<cBBBIII", b"l", kind, 0, 1, len(body), next(self.serials), len(fields))
        socket.send_fds(self.bus, [start + fields + bytes(-len(fields) % 8) + body], fds)

    def _receive(self) -> tuple[int, dict[Any, Any], list[Any]]:
        _, kind, _, _, body_size, serial, header_size = struct.unpack("<cBBBIII", self.incoming.read(16))
        fields, body = self.incoming.read(header_size + -header_size % 8), self.incoming.read(body_size)
        header: dict[Any, Any] = {"serial": serial}
        at = 0
        while at < header_size:
            code = fields[at]
            header[code], at = _unpack(chr(fields[at + 2]), fields, at + 4)
            at += -at % 8
        arguments: list[Any] = []
        at = 0
        while len(arguments) < len(types := header.get(SIGNATURE, "")) and types[len(arguments)] == "s":
            value, at = _unpack("s", body, at)
            arguments.append(value)
        return kind, header, arguments


def _pack(types: str, *values: Any) -> bytes:
    """Marshals basic values. "(" starts a structure, and a "v" takes a (type, value) pair."""
    out, rest = b"", iter(values)

    def put(kind: str, value: Any) -> None:
        nonlocal out
        if kind in NUMBERS:
            out += bytes(-len(out) % struct.calcsize(NUMBERS[kind])) + struct.pack(NUMBERS[kind], value)
        elif kind == "v":
            put("g", value[0])
            put(*value)
        else:
            put("y" if kind == "g" else "u", len(value))
            out += value.encode() + b"\0"

    for kind in types:
        if kind == "(":
            out += bytes(-len(out) % 8)
        else:
            put(kind, next(rest))
    return out


def _unpack(kind: str, data: bytes, at: int) -> tuple[Any, int]:
    if kind in NUMBERS:
        size = struct.calcsize(NUMBERS[kind])
        at += -at % size
        return struct.unpack_from(NUMBERS[kind], data, at)[0], at + size
    size, at = _unpack("y" if kind == "g" else "u", data, at)
    return data[at:at + size].decode(), at + size + 1
