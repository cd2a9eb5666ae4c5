"""`raybootd stacks`."""

import msgspec

from raybootd import access
from raybootd.cli.parser import Arguments
from raybootd.core.protocol.stacks import Stacks, render


def stacks(args: Arguments) -> int:
    found = access.find(args.flags).ask("stacks", Stacks, names=tuple(args.names))
    print(msgspec.json.encode(found).decode() if args.json else "\n".join(render(found)))
    return 0
