"""Damage of every kind is an error that names the file, never a crash or a hang, and can be repaired."""

import subprocess
import sys

import damage_cases
import pytest


@pytest.mark.parametrize(
    "arguments",
    [["bytes"], ["impostors"], ["absurd"], ["random", "0", "8"], ["random-after-kill", "0", "8"]],
    ids=lambda arguments: arguments[0],
)
def test_damage(tmp_path, arguments):
    child = subprocess.run(
        [sys.executable, damage_cases.__file__, tmp_path, *arguments], capture_output=True, text=True
    )
    assert child.returncode == 0, f"{child.stdout}\n{child.stderr}"
    assert len(child.stdout.splitlines()) >= 8
