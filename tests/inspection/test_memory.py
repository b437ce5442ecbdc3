"""Calls that go through a whole buffer hold a few bytes for each episode, and nothing for each step."""

import tracemalloc

import numpy as np
import pytest
from cli_runner import run

import diskreplay as dr
from diskreplay.health import log_survey, row_state_survey
from diskreplay.inspection.report import showcase
from diskreplay.integrations.lerobot import BufferDataset
from diskreplay.sampling import episodes, walking
from diskreplay.statistics import distribution

SIZES = 1 << 16, 3 << 16
# Each call, and the bytes that it may take for each further episode.
CALLS = {
    "scan": (lambda buffer, _: sum(1 for _ in buffer.scan()), 9),
    "scan by episode": (lambda buffer, _: sum(1 for _ in buffer.scan(order="episode")), 9),
    "select": (lambda buffer, _: buffer.select([0, -1]), 9),
    "summarize": (lambda buffer, _: dr.summarize(buffer), 10),
    "report": (lambda buffer, path: dr.write_report(buffer, path.with_suffix(".html")), 10),
    "find_episodes": (lambda buffer, _: dr.find_episodes(buffer, label="first"), 10),
    "show": (lambda buffer, _: run("show", buffer.path), 9),
    "verify": (lambda buffer, _: dr.verify(buffer.path), 4),
    "merge": (lambda buffer, path: dr.merge([buffer.path], path), 26),
    "BufferDataset": (lambda buffer, _: BufferDataset(buffer, fps=30), 42),
}


@pytest.fixture(scope="module", params=[None, 2], ids=["one episode", "short episodes"])
def folders(request, tmp_path_factory):
    """Of each size, with an eighth of the episodes labelled."""
    paths = [tmp_path_factory.mktemp("run") for _ in SIZES]
    for path, steps in zip(paths, SIZES, strict=True):
        with dr.ReplayBuffer(path, sampler=dr.Prioritized()) as buffer:
            ends = np.arange(1, steps + 1) % (request.param or steps) == 0
            buffer.extend(action=np.arange(steps), reward=np.arange(steps) % 7, terminated=ends)
            buffer.episodes.label(range(0, len(buffer.episodes), 8), seen=True)
            buffer.episodes.label(0, first=True)
    return paths


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    """So that even the smaller buffer fills them all."""
    monkeypatch.setattr(episodes, "_SCAN_BYTES", 1 << 18)
    monkeypatch.setattr(walking, "GROUP_EPISODES", 1 << 12)
    monkeypatch.setattr(showcase, "_STEPS_PER_READ", 1 << 12)
    monkeypatch.setattr(log_survey, "_PIECE_ROWS", 1 << 12)
    monkeypatch.setattr(row_state_survey, "_PIECE_BYTES", 1 << 15)
    monkeypatch.setattr(distribution, "SAMPLE_ROWS", 1 << 11)


@pytest.mark.parametrize("name", CALLS)
def test_memory_grows_only_by_a_list_of_the_episodes(folders, tmp_path, name):
    (call, allowed), peaks, counts = CALLS[name], [], []
    for turn, folder in enumerate([folders[0], *folders]):  # the first turn compiles
        with dr.ReplayBuffer(folder, mode="r") as buffer:
            counts.append(len(buffer.episodes))
            tracemalloc.start()
            try:
                call(buffer, tmp_path / str(turn))
                peaks.append(tracemalloc.get_traced_memory()[1])
            finally:
                tracemalloc.stop()
    assert peaks[2] - peaks[1] < allowed * (counts[2] - counts[1]) + 300_000
