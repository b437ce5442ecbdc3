"""The benchmark commands run, at sizes too small for their times to mean anything."""

import json
import subprocess
import sys

from PIL import Image
from places import ROOT

import diskreplay as dr
from benchmarks import device, windows, workload


def run(module, tmp_path, options):
    command = [sys.executable, "-m", module, "--out", tmp_path / "out", "--scratch", tmp_path / "scratch"]
    root = ROOT
    return subprocess.run([*command, *options.split()], cwd=root, capture_output=True, text=True)


def test_a_race_with_cpprb_writes_its_three_results_and_leaves_no_buffer(tmp_path):
    options = "--row add,prioritized,hindsight --peer cpprb --scale 0.002 --stretch 0.01 --rounds 2"
    finished = run("benchmarks", tmp_path, options)
    assert finished.returncode == 0, finished.stderr
    rows = json.loads((tmp_path / "out/rows.json").read_text())["rows"]
    assert [row["name"] for row in rows] == ["add", "prioritized", "hindsight"]
    for row in rows:
        assert row["ratio"] == row["median_us"]["cpprb"] / row["median_us"]["diskreplay"]
        assert len(row["rounds_us"]["diskreplay"]["defaults"]) == 2
    assert "| Add one step" in (tmp_path / "out/rows.md").read_text()
    assert Image.open(tmp_path / "out/rows.png").format == "PNG"
    assert not any((tmp_path / "scratch").iterdir())


def test_windows_are_timed_beside_a_peer_that_draws_the_same_ones(tmp_path):
    steps = workload.episodes(windows.PUSH_T, windows.EPISODE, 2)
    with dr.ReplayBuffer(tmp_path / "buffer") as buffer:
        buffer.extend(**steps)
        (ours,) = buffer.epoch(256, skip_last=windows.PAD_AFTER, offsets=windows.OFFSETS)
    (theirs,) = windows.WindowByWindow(steps).epoch(0)
    for name in windows.OFFSETS:
        assert sorted(ours[name].tolist()) == sorted(theirs[name].tolist())
    windows.main(2, 0, tmp_path / "out", tmp_path / "scratch")
    assert "| epoch" in (tmp_path / "out/windows.md").read_text()


def test_the_loader_is_timed_for_each_kind_of_batch(tmp_path):
    device.main("cpu", 1e-6, 0, tmp_path / "out", tmp_path / "scratch")
    results = json.loads((tmp_path / "out/device.json").read_text())["results"]
    assert [round(figures["MB"]) for figures in results.values()] == [0, 41, 33, 77]


def test_a_cold_run_larger_than_the_disk_is_refused_before_it_writes(tmp_path):
    finished = run("benchmarks.cold", tmp_path, "--gigabytes 1e9")
    assert finished.returncode == 2
    assert "this run needs" in finished.stderr
    assert not any((tmp_path / "scratch").iterdir())
