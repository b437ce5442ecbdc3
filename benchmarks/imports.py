"""Import speed against merely reading the source with its own library, and the import's peak memory.

    python benchmarks/imports.py --gigabytes 10 --only d4rl-images

Each source is written to --folder and deleted afterwards: a case needs twice its size in free disk. Each
timing runs in a fresh process, after a small warm-up, with the source dropped from the page cache. An import
ends with its buffer synced to disk, so `write` times that alone: as many bytes into a plain file. `vs read`
is the import's speed as a share of reading's, and `vs both` as a share of reading and then writing.
"""

import argparse
import multiprocessing
import os
import pickle
import re
import shutil
import tempfile
import time
import warnings
import zipfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

import diskreplay as dr

IMAGE, VECTOR = ((64, 64, 3), np.uint8), ((17,), np.float32)
EPISODE = 1000


def episodes(kind, size):
    """D4RL-style arrays for one episode after another, `size` bytes in all."""
    shape, dtype = kind
    rng = np.random.default_rng(0)
    values = rng.integers(0, 4, (EPISODE, *shape)) if dtype == np.uint8 else rng.random((EPISODE, *shape))
    episode = {
        "observations": values.astype(dtype),
        "actions": rng.random((EPISODE, 6), np.float32),
        "rewards": rng.random(EPISODE, np.float32),
        "terminals": np.zeros(EPISODE, bool),
        "timeouts": np.arange(EPISODE) == EPISODE - 1,
    }
    return episode, max(2, int(size // sum(array.nbytes for array in episode.values())))


def fill(create, episode, count):
    """Make an array for each of the episode's with `create(name, shape, dtype)`, and repeat it in there."""
    for name, array in episode.items():
        target = create(name, (count * EPISODE, *array.shape[1:]), array.dtype)
        block = np.concatenate([array] * min(count, max(1, (64 << 20) // array.nbytes)))
        for start in range(0, count * EPISODE, len(block)):
            target[start : start + len(block)] = block[: count * EPISODE - start]


def write_d4rl(path, episode, count, **options):
    import h5py

    with h5py.File(path, "w") as file:
        fill(partial(file.create_dataset, **options), episode, count)


def write_robomimic(path, episode, count):
    import h5py

    names = {"observations": "obs/image", "actions": "actions", "rewards": "rewards", "timeouts": "dones"}
    with h5py.File(path, "w") as file:
        for demo in range(count * 5):
            for name, theirs in names.items():
                file[f"data/demo_{demo}/{theirs}"] = episode[name][-EPISODE // 5 :]


def write_ogbench(path, episode, count):
    arrays = {"observations": episode["observations"], "actions": episode["actions"]}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, array in (arrays | {"terminals": episode["timeouts"]}).items():
            header = np.lib.format.header_data_from_array_1_0(array)
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                shape = (count * EPISODE, *array.shape[1:])
                np.lib.format.write_array_header_1_0(member, header | {"shape": shape})
                for _ in range(count):
                    member.write(array.tobytes())


def write_zarr(path, episode, count):
    import zarr

    def create(name, shape, dtype):
        return root.create_array(f"data/{name}", shape=shape, dtype=dtype, chunks=(160, *shape[1:]))

    root = zarr.open_group(path, mode="w", zarr_format=2)
    root.create_array("meta/episode_ends", data=np.arange(1, count + 1) * EPISODE)
    fill(create, {"img": episode["observations"], "action": episode["actions"]}, count)


def write_minari(path, episode, count, storage):
    from gymnasium import spaces
    from minari.data_collector import EpisodeBuffer
    from minari.dataset.minari_storage import MinariStorage

    seen = episode["observations"]
    low, high = (0, 255) if seen.dtype == np.uint8 else (0, 1)
    space = spaces.Box(low, high, seen.shape[1:], seen.dtype)
    steps = {
        "actions": episode["actions"][1:],
        "rewards": episode["rewards"][1:],
        "terminations": episode["terminals"][1:],
        "truncations": episode["timeouts"][1:],
    }
    dataset = MinariStorage.new(path, space, spaces.Box(0, 1, (6,)), data_format=storage)
    dataset.get_size = lambda: 0.0  # it would walk the whole folder after every episode
    dataset.update_episodes(EpisodeBuffer(observations=seen, **steps) for _ in range(count))


def write_sb3(path, episode, count):
    """Unlike the others, this needs memory for the whole source, as does reading it with pickle."""
    from gymnasium import spaces
    from stable_baselines3.common.buffers import ReplayBuffer
    from stable_baselines3.common.save_util import save_to_pkl

    seen = episode["observations"]
    buffer = ReplayBuffer(
        count // 2 * EPISODE, spaces.Box(0, 255, seen.shape[1:], seen.dtype), spaces.Discrete(2)
    )
    buffer.observations.reshape(-1, *seen.shape)[:] = seen
    buffer.next_observations.reshape(-1, *seen.shape)[:] = np.roll(seen, -1, axis=0)
    buffer.dones[EPISODE - 1 :: EPISODE] = 1
    buffer.full = True
    with path.open("wb") as file:
        save_to_pkl(file, buffer)


def read_in_slices(array):
    rows = max(1, (64 << 20) // (array.nbytes // array.shape[0]))
    chunk = array.chunks[0] if array.chunks else 1
    rows = max(chunk, rows - rows % chunk)
    for start in range(0, array.shape[0], rows):
        array[start : start + rows]


def read_hdf5(path):
    import h5py

    with h5py.File(path) as file:
        file.visititems(lambda _, node: read_in_slices(node) if isinstance(node, h5py.Dataset) else None)


def read_npz(path):
    with zipfile.ZipFile(path) as archive:
        for name in archive.namelist():
            with archive.open(name) as member:
                while member.read(np.lib.format.BUFFER_SIZE):  # as np.load does, without keeping it all
                    pass


def read_zarr(path):
    import zarr

    for _, array in zarr.open_group(path, mode="r")["data"].arrays():
        read_in_slices(array)


def read_minari(path):
    from minari.dataset.minari_storage import MinariStorage

    dataset = MinariStorage.read(path)
    for _ in dataset.get_episodes(range(dataset.total_episodes)):
        pass


def read_sb3(path):
    with path.open("rb") as file:
        pickle.load(file)


CASES = {
    "d4rl-gzip": (VECTOR, partial(write_d4rl, compression="gzip", compression_opts=1), read_hdf5),
    "d4rl-plain": (VECTOR, write_d4rl, read_hdf5),
    "d4rl-images": (IMAGE, write_d4rl, read_hdf5),
    "robomimic": (IMAGE, write_robomimic, read_hdf5),
    "ogbench": (IMAGE, write_ogbench, read_npz),
    "diffusion-policy": (IMAGE, write_zarr, read_zarr),
    "minari-hdf5": (VECTOR, partial(write_minari, storage="hdf5"), read_minari),
    "minari-jpeg": (IMAGE, partial(write_minari, storage="hdf5"), read_minari),
    "minari-arrow": (VECTOR, partial(write_minari, storage="arrow"), read_minari),
    "minari-parquet": (VECTOR, partial(write_minari, storage="parquet"), read_minari),
    "sb3": (IMAGE, write_sb3, read_sb3),
}


def write_sources(case, folder, size):
    warnings.simplefilter("ignore")
    kind, write, _ = CASES[case]
    write(folder / "warm-up", *episodes(kind, 0))
    write(folder / "source", *episodes(kind, size))


def import_source(path):
    dr.import_dataset(path, path.with_suffix(".buffer"), allow_pickle=True)


def timed(work, folder):
    work(folder / "warm-up")
    for file in (folder / "source", *(folder / "source").rglob("*")):
        descriptor = os.open(file, os.O_RDONLY)
        os.fsync(descriptor)
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        os.close(descriptor)
    start = time.perf_counter()
    work(folder / "source")
    return time.perf_counter() - start


def in_fresh_process(function, *arguments):
    """The function's result, and the most anonymous memory that its process held."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        status = Path(f"/proc/{pool.submit(os.getpid).result()}/status")
        future, peak = pool.submit(function, *arguments), 0
        while not future.done():
            peak = max(peak, int(re.search(r"RssAnon:\s*(\d+)", status.read_text())[1]) * 1024)
            time.sleep(0.01)
        return future.result(), peak


def time_plain_write(path, size):
    block = os.urandom(8 << 20)
    start = time.perf_counter()
    with path.open("wb", buffering=0) as file:
        for _ in range(size // len(block)):
            file.write(block)
        os.fsync(file.fileno())
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--gigabytes", type=float, default=0.3, help="each source's size, uncompressed")
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--folder", help="where to write (default: the system's temporary folder)")
    options = parser.parse_args()
    print(
        f"{'source':18}{'read s':>8}{'write s':>9}{'import s':>10}{'vs read':>9}{'vs both':>9}{'peak MB':>9}"
    )
    for case in options.only:
        with tempfile.TemporaryDirectory(dir=options.folder) as name:
            folder = Path(name)
            in_fresh_process(write_sources, case, folder, options.gigabytes * 1e9)
            read, _ = in_fresh_process(timed, CASES[case][2], folder)
            took, peak = in_fresh_process(timed, import_source, folder)
            size = dr.describe(folder / "source.buffer")["bytes_on_disk"]
            shutil.rmtree(folder / "source.buffer")
            write = time_plain_write(folder / "plain", size)
        ratios = f"{read / took:8.2f}x{(read + write) / took:8.2f}x"
        print(f"{case:18}{read:8.2f}{write:9.2f}{took:10.2f}{ratios}{peak / 1e6:9.0f}", flush=True)


if __name__ == "__main__":
    main()
