"""Codecs, text, varying lengths, bfloat16, metadata, labels and edits, through copies and exports."""

import h5py
import minari
import ml_dtypes
import numpy as np
import pytest
import zarr
from cli_runner import run
from dataset_samples import assert_same, contents, make_buffer, save_npz, states, without
from striped_frames import frames, numbers_in

import diskreplay as dr
from diskreplay.datasets import pictures
from diskreplay.errors import InvalidInputError

LABELS = [{"success": True}, {"notes": ["a", 1]}]
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:minari")


def rich_buffer(path, compress="zstd", **metadata):
    """Three episodes, of which the middle one is dropped."""
    fields = {
        "obs": {"points": dr.Field((None, 2), np.float32)},
        "feature": dr.Field((2,), "bfloat16"),
    }
    rng = np.random.default_rng(0)
    with dr.ReplayBuffer(path, fields=fields, compress=compress, metadata={"fps": 5} | metadata) as buffer:
        for episode, length in enumerate((3, 2, 4)):
            seen = {
                "image": frames(range(length + 1)) + rng.integers(0, 20, (length + 1, 64, 96, 3), np.uint8),
                "points": [states(episode, step)[1:] for step in range(length + 1)],
                "hint": ["é" * step for step in range(length + 1)],
            }
            buffer.extend(
                obs={name: values[:-1] for name, values in seen.items()},
                next_obs={name: values[1:] for name, values in seen.items()},
                action=rng.random((length, 2), np.float32),
                reward=np.zeros(length),
                task=[f"task {episode} ✓"] * length,
                feature=rng.random((length, 2)).astype(ml_dtypes.bfloat16),
                terminated=np.arange(length) == length - 1,
                truncated=np.zeros(length, bool),
            )
        buffer.add_field("advantage", dr.Field((), np.float32))
        buffer.update(buffer.ids(), reward=np.arange(9), advantage=-np.arange(9))
        for episode, labels in enumerate([LABELS[0], {"bad": True}, LABELS[1]]):
            buffer.episodes.label(episode, **labels)
        buffer.episodes.drop(1)
    return path


def described(path):
    with dr.ReplayBuffer(path, mode="r") as buffer:
        labels = [buffer.episodes.labels(i) for i in range(len(buffer.episodes))]
        return {"fields": buffer.fields, "metadata": buffer.metadata, "labels": labels}


@pytest.mark.parametrize("compress", [None, "zstd", "jpeg:70"])
def test_a_copy_keeps_everything_and_loses_no_more_of_an_image(tmp_path, compress):
    source = rich_buffer(tmp_path / "a", compress)
    for number, again in enumerate([None, compress]):
        assert dr.merge([source], tmp_path / str(number), compress=again).notes == []
        assert_same(contents(tmp_path / str(number)), contents(source))
        assert described(tmp_path / str(number)) == described(source)
    dr.filter_episodes(source, tmp_path / "last", min_length=4)
    assert described(tmp_path / "last")["labels"] == LABELS[1:]
    assert contents(tmp_path / "last")["advantage"].tolist() == [-5, -6, -7, -8]


@pytest.mark.parametrize("before", ["none", "zstd", "jpeg:70"])
@pytest.mark.parametrize("after", ["none", "zstd", "jpeg:95"])
def test_a_copy_can_change_the_codec(tmp_path, before, after):
    source = rich_buffer(tmp_path / "a", before)
    printed = run("filter", source, tmp_path / "b", "--compress", after)
    codec = {"none": None, "zstd": "zstd", "jpeg:95": dr.Jpeg(95)}[after]
    assert described(tmp_path / "b")["fields"]["obs"]["image"].codec == codec
    assert ("encoded again" in printed) == (before == "jpeg:70" and after == "jpeg:95")
    lossy = ("obs/image", "next_obs/image") if after == "jpeg:95" else ()
    assert_same(without(contents(tmp_path / "b"), *lossy), without(contents(source), *lossy))


@pytest.mark.parametrize("order", [1, -1])
def test_a_merge_of_unlike_sources_degrades_nothing_and_says_what_it_left(tmp_path, order):
    sources = [rich_buffer(tmp_path / "a", "jpeg", seed=0), rich_buffer(tmp_path / "b", None, seed=1)][
        ::order
    ]
    result = dr.merge(sources, tmp_path / "out")
    images = np.concatenate([contents(source)["obs/image"] for source in sources])
    np.testing.assert_array_equal(contents(result.path)["obs/image"], images)
    assert "JPEG was decoded" in result.notes[0] and result.notes[1].endswith("differ: seed")
    assert without(described(result.path), "fields") == {"metadata": {"fps": 5}, "labels": LABELS * 2}


@pytest.mark.parametrize("format", ["zarr", "npz", "d4rl", "minari", "lerobot"])
def test_every_export_holds_every_value_or_says_that_it_does_not(tmp_path, format):
    source = rich_buffer(tmp_path / "a")
    options = {"video": False} if format == "lerobot" else {}
    notes = " ".join(dr.export_dataset(source, tmp_path / "out", format=format, **options).notes)
    assert "feature is written as float32" in notes and "obs/points is written as its values, padded" in notes
    found = contents(dr.import_dataset(tmp_path / "out", tmp_path / "b").path)
    found = {name.removeprefix("infos/"): values for name, values in found.items()}
    for name, values in contents(source).items():
        if name.endswith("points/values"):
            values = np.pad(values, [(0, 0), (0, 4 - values.shape[1]), (0, 0)])
        if not (format == "lerobot" and name.startswith("next_obs")):
            assert np.asarray(found[name]).tolist() == np.asarray(values).tolist(), name
    kept = described(tmp_path / "b")
    if format in ("zarr", "lerobot"):
        assert (kept["metadata"]["fps"], kept["labels"]) == (5, LABELS)
    else:
        assert "left out the metadata and the labels" in notes


def test_other_readers_get_the_text(tmp_path):
    source, expected = rich_buffer(tmp_path / "a"), ["task 0 ✓"] * 3 + ["task 2 ✓"] * 4
    assert np.load(dr.export_dataset(source, tmp_path / "d.npz").path)["task"].tolist() == expected
    with h5py.File(dr.export_dataset(source, tmp_path / "d.hdf5").path) as file:
        assert file["task"].asstr()[:].tolist() == expected
    episode = minari.MinariDataset(dr.export_dataset(source, tmp_path / "d", format="minari").path / "data")[
        0
    ]
    assert list(episode.observations["hint"]) == ["", "é", "éé", "ééé"]


def test_a_zarr_export_has_real_observations_and_named_dimensions(tmp_path):
    with dr.ReplayBuffer(tmp_path / "a", frame_stack=2, compress="zstd") as buffer:
        stacks = np.stack([frames(range(700))[..., 0], frames(range(1, 701))[..., 0]], axis=1)
        buffer.extend(obs=stacks[:-1], next_obs=stacks[1:], reward=np.arange(699), task=["go"] * 699)
    for _ in range(2):
        run("export", tmp_path / "a", tmp_path / "a.zarr", "--overwrite")
    group = zarr.open_group(tmp_path / "a.zarr", mode="r")
    np.testing.assert_array_equal(group["obs"][:], stacks[:-1])
    np.testing.assert_array_equal(group["next_obs"][:], stacks[1:])
    assert group["next_obs"].metadata.dimension_names == ("step", "obs_dim_0", "obs_dim_1", "obs_dim_2")
    assert (group["reward"].metadata.dimension_names, group["task"][:2].tolist()) == (("step",), ["go"] * 2)


def test_a_zarr_export_imports_as_it_was(tmp_path):
    dr.export_dataset(make_buffer(tmp_path / "a"), tmp_path / "a.zarr")
    result = dr.import_dataset(tmp_path / "a.zarr", tmp_path / "b")
    assert (result.format, result.notes) == ("zarr", [])
    assert_same(contents(result.path), contents(tmp_path / "a"))


@pytest.mark.parametrize(("text", "message"), [("a\0", "NUL"), ("a" * 5000, "over 4096 characters")])
def test_text_that_an_npz_cannot_hold_is_refused(tmp_path, text, message):
    with dr.ReplayBuffer(tmp_path / "a") as buffer:
        buffer.add(task=text)
    with pytest.raises(InvalidInputError, match=message):
        dr.export_dataset(buffer, tmp_path / "a.npz")
    assert zarr.open_group(dr.export_dataset(buffer, tmp_path / "a.zarr").path)["task"][:].tolist() == [text]


def test_an_import_can_compress(tmp_path):
    source = save_npz(tmp_path / "d.npz", {"obs": frames(range(5)), "episode_starts": [1, 0, 1, 0, 0]})
    run("import", source, tmp_path / "a", "--compress", "zstd")
    assert described(tmp_path / "a")["fields"]["obs"].codec == "zstd"
    np.testing.assert_array_equal(contents(tmp_path / "a")["obs"], frames(range(5)))
    assert described(dr.import_dataset(source, tmp_path / "b", compress=dr.Jpeg(80)).path)["fields"][
        "obs"
    ].codec == dr.Jpeg(80)


def test_a_jpeg_that_claims_a_huge_size_is_refused_before_it_is_decoded():
    image = bytearray(dr.Jpeg().encode(np.zeros((16, 16, 3), np.uint8)))
    start = image.index(b"\xff\xc0") + 5  # the height and the width, in the frame's header
    image[start : start + 4] = (9000).to_bytes(2) * 2
    with pytest.raises(dr.FormatError, match="9000 by 9000, which is over the limit"):
        pictures.decode(bytes(image), (9000, 9000))


def test_a_copy_has_a_rewritten_jpeg_field_and_labels_of_any_name(tmp_path):
    with dr.ReplayBuffer(tmp_path / "a", compress="jpeg") as buffer:
        buffer.extend(goal=frames([1, 2, 3]))
        buffer.update(buffer.ids()[1:2], goal=frames([7]))
        buffer.episodes.label(0, episodes=1, self=2)
    dr.merge([tmp_path / "a"], tmp_path / "b")
    assert numbers_in(contents(tmp_path / "b")["goal"]) == [1, 7, 3]
    assert described(tmp_path / "b")["labels"] == [{"episodes": 1, "self": 2}]
