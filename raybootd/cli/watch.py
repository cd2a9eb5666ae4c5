"""`--watch`: showing an answer again whenever it changes."""

import sys
import time
from collections.abc import Callable

import msgspec

from raybootd.cli.parser import Arguments
from raybootd.errors import RaybootdError

PERIOD = 1.0


def show(args: Arguments, look: Callable[[], str]) -> int:
    shown = look()
    live = args.watch and sys.stdout.isatty() and not args.json
    while True:
        print("\x1b[H\x1b[2J" * live + shown, end="\n" * bool(shown), flush=True)
        if not args.watch:
            return 0
        last = shown
        while shown == last:
            time.sleep(PERIOD)
            try:
                shown = look()
            except RaybootdError as error:
                shown = msgspec.json.encode({"error": str(error)}).decode() if args.json else str(error)
