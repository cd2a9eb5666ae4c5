"""`--help` and shell completion."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from raybootd.cli import help
from raybootd.cli.parser import COMMANDS
from tests.conftest import need
from tests.hosts import RAYBOOTD


def test_help_lists_each_command_once_under_what_it_is_for():
    text = subprocess.run([RAYBOOTD, "--help"], capture_output=True, text=True, check=True).stdout
    assert sorted(re.findall(r"^  ([a-z][\w-]+)  ", text, re.MULTILINE)) == sorted(COMMANDS)
    assert "find out what broke:\n  why " in text


def test_a_command_of_no_group_is_listed_and_an_empty_group_is_not():
    assert help.listing({"why": "Say why.", "new": "Do it."}).splitlines()[:5] == [
        "find out what broke:",
        "  why  Say why.",
        "",
        "other commands:",
        "  new  Do it.",
    ]


@pytest.mark.parametrize(
    ("line", "offered"),
    [
        ("raybootd hand", ["handover"]),
        ("raybootd events --s", ["--secret-file", "--since", "--state-dir"]),
        ("raybootd serve --head-s", ["--head-store"]),
        ("raybootd events --html pa", ["page.html"]),
    ],
)
def test_bash_completes(line, offered, tmp_path):
    need("bash")
    (tmp_path / "page.html").touch()
    script = """eval "$(raybootd completion bash)"
    COMP_LINE=$1 COMP_POINT=${#1} COMP_TYPE=9
    $(complete -p raybootd | sed 's/.* -F //')
    echo "${COMPREPLY[@]}"
    """
    env = os.environ | {"PATH": f"{Path(RAYBOOTD).parent}:{os.environ['PATH']}"}
    shown = subprocess.run(
        ["bash", "-c", script, "bash", line], env=env, cwd=tmp_path, capture_output=True, text=True
    )
    assert sorted(shown.stdout.split()) == offered, shown.stderr
