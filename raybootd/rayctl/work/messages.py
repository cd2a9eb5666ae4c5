"""The classes of work.proto, fitted to the installed Ray."""

import ast
import functools
import re
from pathlib import Path
from typing import Any

from raybootd.rayctl import internals
from raybootd.rayctl.rpc import RayError
from raybootd.rayctl.work import names

DESCRIPTORS = Path(__file__).with_name("work.binpb")
_SERIALIZED = re.compile(r"(?:AddSerializedFile\(|serialized_pb=)(b'.*')")


def _rays_own(module: str) -> Any:
    """The descriptor in one of Ray's generated modules, which cannot be imported without all of Ray."""
    from google.protobuf import descriptor_pb2

    found = _SERIALIZED.search(internals.source(module) or "")
    return descriptor_pb2.FileDescriptorProto.FromString(ast.literal_eval(found[1]) if found else b"")


def _numbered(file: Any) -> list[Any]:
    fields = [field for kind in file.message_type if kind.name == "PubMessage" for field in kind.field]
    return fields + [value for kind in file.enum_type if kind.name == "ChannelType" for value in kind.value]


@functools.cache
def _rays_numbers() -> dict[str, int]:
    return {item.name: item.number for item in _numbered(_rays_own(names.PUBSUB_MODULE))}


@functools.cache
def messages() -> dict[str, Any]:
    """By name."""
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    (file,) = descriptor_pb2.FileDescriptorSet.FromString(DESCRIPTORS.read_bytes()).file
    theirs = _rays_numbers()
    for item in _numbered(file):
        # The first value of an enum must stay 0.
        item.number = item.number and theirs.get(item.name, item.number)
    found = message_factory.GetMessages([file], descriptor_pool.DescriptorPool())
    return {name.removeprefix("raybootd.work."): kind for name, kind in found.items()}


@functools.cache
def publisher(channel: str) -> str:
    """The service of that channel. There is no guessing: GCS may abort if it is asked for a channel that it lacks."""
    services = {service.name for service in _rays_own(names.SERVICES_MODULE).service}
    for service in names.PUBLISHERS[channel] if channel in _rays_numbers() else ():
        if service in services:
            return service
    raise RayError(f"this Ray does not publish {channel}")
