"""Writes the tables of settings.md from the code: `make docs`."""

import re
from pathlib import Path

from raybootd.cli.parser import COMMANDS, default_text
from raybootd.config.settings import OPTIONS, Settings, flag

PAGE = Path(__file__).with_name("settings.md")


def _table(header: list[str], rows: list[list[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |\n" for line in lines)


def _setting(key: str) -> list[str]:
    option = OPTIONS[key]
    name = f"`{flag(key)} {option.metavar}".strip() + "`" + " ↻" * option.reloads
    if getattr(Settings(), key) is True:
        name += f", `{flag(f'no_{key}')}`"
    return [name, option.help + " Repeatable." * option.repeats, default_text(key)]


def page() -> str:
    tables = {
        "commands": _table(["Command", "Does"], [[f"`{name}`", row[1]] for name, row in COMMANDS.items()]),
        "settings": _table(["Flag", "Meaning", "Default"], [_setting(key) for key in OPTIONS]),
    }
    return re.sub(
        r"(<!-- (commands|settings) -->\n).*?(?=<!-- end -->)",
        lambda found: found[1] + tables[found[2]],
        PAGE.read_text("utf-8"),
        flags=re.DOTALL,
    )


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
