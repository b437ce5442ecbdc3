"""Damage a buffer in many ways, and check each outcome. It prints each case first, so a crash names it.

python tests/support/damage_cases.py FOLDER GROUP [SEED [COUNT]]

The groups are `bytes`, `impostors`, `absurd`, `random` and `random-values`, which scrambles a buffer with
every kind of value and edit. The last two can end in `-after-kill`.
"""

import faulthandler
import os
import shutil
import sys
import traceback
from functools import partial
from pathlib import Path

import damaged_buffers
import numpy as np
import rich_buffers
from damaged_buffers import CHECKPOINT, flip, overwrite, reseal, snapshot
from syncs import syncs_replaced

import diskreplay as dr

HANG_SECONDS = 300  # the first case may have to compile every kernel
LOG = "data-0/log-0"
SAMPLING = "data-0/sampling"

# One file of each kind, and a byte of it that is in use.
SHARDS = {
    "control/c.0": 16,
    f"{LOG}/cursor/c.0.0": 264,
    f"{LOG}/links/c.3.0": 70,
    f"{LOG}/stamps/c.0.0": 800,
    f"{LOG}/forward/c.0": 400,
    f"{LOG}/episodes/c.0.0": 16 * 16 + 8,
    f"{LOG}/discards/c.0.0": 0,
    f"{LOG}/fields/next_obs.frames/c.1.0.0": 584,
    f"{LOG}/fields/reward/c.0": 400,
    f"{LOG}/keyframes/next_obs.frames/c.0.0.0.0": 16 * 48,
    "data-0/log-1/links/c.0.0": 900,
    f"{SAMPLING}/priorities/log-0/c.0": 807,
    f"{SAMPLING}/tokens/log-0/c.0.0": 1607,
    f"{SAMPLING}/tree/log-0/c.0.0": 62,
    f"{SAMPLING}/updates.note/log-0/c.0.0": 1210,
    f"{CHECKPOINT}/data-0/log-0/fields/serial/c.0": 9,
}
DOCUMENTS = dict.fromkeys(
    [
        "zarr.json",
        "control/manifest.json",
        f"{LOG}/cursor/state-a.json",
        f"{LOG}/cursor/state-b.json",
        f"{LOG}/zarr.json",
        f"{LOG}/links/zarr.json",
        f"{SAMPLING}/priorities/zarr.json",
        f"{SAMPLING}/tree/zarr.json",
        f"{CHECKPOINT}/zarr.json",
    ],
    20,
)
LOCKS = ["control/lock", f"{LOG}/cursor/writer.lock", f"{LOG}/cursor/custody.lock"]
FOLDERS = ["control", "data-0", f"{LOG}/cursor", f"{LOG}/fields", f"{SAMPLING}/priorities", CHECKPOINT]


def remove(path):
    shutil.rmtree(path) if path.is_dir() else path.unlink()


def truncate(path):
    content = path.read_bytes()
    path.unlink()
    path.write_bytes(content[: len(content.rstrip()) // 2])


def outside(path):
    return next(parent for parent in path.parents if parent.name == "case").with_name("outside")


def link_out(path):
    path.symlink_to(path.rename(outside(path) / "target"))


def make_fifo(path):
    remove(path)
    os.mkfifo(path)


def make_folder(path):
    path.unlink()
    path.mkdir()


def byte_cases():
    for name, offset in (SHARDS | DOCUMENTS).items():
        if name != f"{SAMPLING}/tree/zarr.json":  # without which the tree is simply made anew
            yield f"delete {name}", name, remove
        yield f"truncate {name}", name, truncate
        yield f"flip {name}", name, partial(flip, offset=offset)


def impostor_cases():
    some = [*list(SHARDS)[:3], *list(SHARDS)[-5:], *list(DOCUMENTS)[::2], *LOCKS]
    for number, name in enumerate(some):
        for damage in (link_out, (make_fifo, make_fifo, make_folder)[number % 3]):
            yield f"{damage.__name__} {name}", name, damage
    for name in FOLDERS:
        yield f"link_out {name}", name, link_out


def absurd_cases():
    """Valid checksums over content that no writer would produce."""

    def put(*keys, value):
        def change(document):
            for key in keys[:-1]:
                document = document[key]
            document[keys[-1]] = value

        return change

    def in_both_states(path, change):
        reseal(path, change)
        reseal(path.with_name("state-b.json"), change)

    edits = {
        "zarr.json": [
            ("data", "../outside"),
            ("data", "data-9"),
            ("checkpoints", 0, "folder", "/tmp"),
            ("capacity", -1),
            ("shifts", "links", 60),
            ("fields", 0, "shape", [1 << 40]),
            ("fields", -1, "dtype", "object"),
            ("fields", -1, "path", ["../../../../outside"]),
            ("writers", [None] * 5000),
        ],
        f"{LOG}/cursor/state-a.json": [
            ("counts", "head", 1 << 43),
            ("counts", "tail", 1 << 20),
            ("counts", "dead", 50),
            ("counts", "episodes", 3),
            ("counts", "keyframes", 3),
            ("counts", "live_episodes", 1 << 40),
            ("counts", "blind", 1 << 40),
            ("breaks", []),
            ("last_rows", [1 << 40]),
        ],
        f"{SAMPLING}/priorities/zarr.json": [("marks", [[0, -1, 0, 0]]), ("settings", 7)],
        f"{SAMPLING}/tree/zarr.json": [("settings", 7)],
    }
    for name, changes in edits.items():
        for *keys, value in changes:
            edit = in_both_states if "state-a" in name else reseal
            yield f"{keys} = {value!r:.20} in {name}", name, partial(edit, change=put(*keys, value=value))
    # These are valid in themselves, so it is the shards that are found wanting.
    for *keys, value in [
        ("fields", -1, "shape", [1 << 21]),
        ("shifts", "links", 22),
    ]:
        change = put(*keys, value=value)
        yield (
            f"{keys} = {value}",
            LOG,
            lambda path, change=change: reseal(path.parents[1] / "zarr.json", change),
        )


def random_cases(original, seed, count, *, everywhere):
    """Wild words in the arrays that the kernels follow, or in all arrays and labels.

    Those that land in unused bytes do no harm.
    """
    random = np.random.default_rng(seed)
    followed = {"links", "forward", "episodes", "discards", "cursor", "priorities", "tokens", "tree"}
    files = [*original.glob("data-0/**/c.*"), *original.glob("data-0/**/*.jsonl")]
    shards = sorted(path for path in files if everywhere or followed & set(path.parts))
    # Each array is as likely as any other, however many shards it has.
    weights = np.array([1 / sum(other.parent == path.parent for other in shards) for path in shards])
    values = [0, -1, 1, 5, 40, 200, 1 << 20, (1 << 31) - 1, -(1 << 31), 0x7FF00000, 0x7FE00000]

    def scramble(path, places, words):
        used = len(path.read_bytes()[: 4096 if everywhere else 1024].rstrip(b"\0")) // 4 + 1
        for place, word in zip(places, words, strict=True):
            overwrite(path, 4 * int(place * used), np.int32(word).tobytes())

    for number in range(count):
        name = str(random.choice(shards, p=weights / weights.sum()).relative_to(original))
        size = random.choice([1, 3, 30])
        damage = partial(scramble, places=random.random(size), words=random.choice(values, size))
        yield f"scramble {number} of {name}", name, damage


def check_case(subject, original, before, work, name, damage, *, must_show, killed):
    root = work / "case"

    def damaged_copy():
        for folder in (root, work / "outside"):
            shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(original, root)
        (work / "outside").mkdir()
        damage(root / name)
        return snapshot(work / "outside")

    elsewhere = damaged_copy()
    for use in subject.uses(root):
        try:
            use()
        except dr.DiskReplayError as error:
            assert not must_show or str(root) in str(error), f"no file is named in {error!r}"
    assert snapshot(work / "outside") == elsewhere, "a use wrote outside the buffer"

    elsewhere = damaged_copy()
    problems = dr.verify(root)
    assert not must_show or any(Path(each.path).is_relative_to(root / name) for each in problems), problems
    report = dr.repair(root)
    assert bool(report.actions) == bool(problems)
    assert dr.verify(root) == []
    after = subject.contents(root)
    if problems or not killed:  # damage past the last flush looks like a power cut
        assert after.keys() <= before.keys() or "stamps" in name  # times decide whose step is evicted
        is_uncounted = name == "data-0" and any("uncounted" in action for action in report.actions)
        assert len(before) - len(after) == report.lost_steps or is_uncounted, report
    assert snapshot(work / "outside") == elsewhere, "the repair wrote outside the buffer"


def main(folder, group, seed=0, count=30):
    work, failures = Path(folder), 0
    killed, has_values = group.endswith("-after-kill"), group.startswith("random-values")
    subject = rich_buffers if has_values else damaged_buffers
    original = subject.build(work / "original", killed=killed)
    before = subject.contents(original)
    groups = {"bytes": byte_cases, "impostors": impostor_cases, "absurd": absurd_cases}
    scrambles = partial(random_cases, original, int(seed), int(count), everywhere=has_values)
    cases = groups.get(group, scrambles)()
    faulthandler.enable()
    for label, name, damage in cases:
        print(label, flush=True)
        faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
        try:
            check_case(
                subject, original, before, work, name, damage, must_show=group in groups, killed=killed
            )
        except Exception:
            failures += 1
            print(f"FAILED {label}\n{traceback.format_exc()}", flush=True)
    return failures > 0


if __name__ == "__main__":
    with syncs_replaced(lambda _: None):  # no power is cut here, and they take most of the time
        sys.exit(main(*sys.argv[1:]))
