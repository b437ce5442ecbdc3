"""The package works when built and installed elsewhere, in a folder that cannot be written to."""

import inspect
import os
import shutil
import subprocess
import sys

import pytest
from mounts import UNSHARE, need_namespaces
from places import ROOT, python_blocks

import diskreplay as dr

# As root, permissions would not stop a write, so the folder is mounted read-only instead.
READ_ONLY = [*UNSHARE, "sh", "-c", 'mount --bind -o ro "$0" "$0" && exec "$@"']


def test_the_first_example_and_info_run_from_a_read_only_install(tmp_path):
    need_namespaces()
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "diskreplay", source / "diskreplay", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-build-isolation"]
    subprocess.run([*pip, "--target", site, source], check=True)

    def files(root):
        return {path.relative_to(root) for path in root.rglob("*.*") if "__pycache__" not in path.parts}

    assert files(site / "diskreplay") == files(source / "diskreplay")

    def run(*command):
        environment = os.environ | {"PYTHONPATH": str(site)}
        return subprocess.check_output([*READ_ONLY, site, *command], cwd=tmp_path, env=environment, text=True)

    assert str(site) in run(sys.executable, "-c", python_blocks(ROOT / "README.md")[0] + "print(dr.__file__)")
    assert "1,000" in run(site / "bin/diskreplay", "info", "runs/walk")


@pytest.mark.parametrize(("in_ci", "outcome"), [("", "1 skipped"), ("true", "1 failed")])
def test_without_user_namespaces_their_tests_are_skipped_except_in_ci(in_ci, outcome, tmp_path):
    (tmp_path / "unshare").write_text("#!/bin/sh\necho 'unshare: Operation not permitted' >&2\nexit 1\n")
    (tmp_path / "unshare").chmod(0o755)
    environment = os.environ | {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}", "CI": in_ci}
    command = [sys.executable, "-m", "pytest", "-rsf", "-p", "no:cacheprovider", __file__, "-k", "read_only"]
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert outcome in result.stdout and "needs unprivileged user namespaces" in result.stdout


def test_the_signature_of_each_public_call_can_be_read():
    """An annotation is evaluated only when an editor asks for it, and then needs its names imported."""
    public = [getattr(dr, name) for name in dir(dr) if not name.startswith("_")]
    methods = [member for each in public if inspect.isclass(each) for _, member in inspect.getmembers(each)]
    signatures = {each: inspect.signature(each) for each in filter(inspect.isfunction, public + methods)}
    assert signatures[dr.summarize].parameters["buffer"].annotation is dr.ReplayBuffer
