import contextvars
import gc
import itertools
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from types import SimpleNamespace

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import diskreplay as dr
from diskreplay.integrations import torch as helpers
from diskreplay.integrations.torch import DeviceLoader, ReplayDataset, to_torch
from diskreplay.storage.format import settings


@pytest.fixture
def buffer(tmp_path):
    with dr.ReplayBuffer(tmp_path, fields={"memory": dr.Field(mutable=True)}, seed=0) as buffer:
        states = np.arange(10_001, dtype=np.float32)
        buffer.extend(obs={"x": states[:-1]}, next_obs={"x": states[1:]}, memory=np.zeros(10_000))
        yield buffer


def test_tensors_share_the_batch_s_memory(buffer):
    batch = buffer.sample(8)
    tensors = to_torch(batch)
    assert tensors["obs"]["x"].data_ptr() == batch["obs"]["x"].ctypes.data
    assert to_torch(batch, "meta")["id"].device.type == "meta"
    buffer.update_priorities(tensors["id"], torch.full((8, 1), 3.0, requires_grad=True))
    assert (buffer.priorities(batch["id"]) == 3).all()


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_workers_draw_different_true_batches_and_follow_the_writer(buffer, start):
    dataset = ReplayDataset(buffer, 64, batches=5)
    loader = DataLoader(dataset, None, num_workers=2, multiprocessing_context=start, persistent_workers=True)
    batches = [*loader, *loader]
    assert len({tuple(batch["id"].tolist()) for batch in batches}) == 10
    assert all((batch["next_obs"]["x"] == batch["obs"]["x"] + 1).all() for batch in batches)
    for value in (1, 2):
        buffer.update(buffer.ids(), memory=np.full(10_000, value))
        assert all((batch["memory"] == value).all() for batch in loader)
    buffer.clear()
    buffer.add(obs={"x": -5}, next_obs={"x": -4}, memory=0)
    assert all((batch["obs"]["x"] == -5).all() for batch in loader)


def test_torch_s_seed_fixes_the_workers_draws(buffer):
    def epoch(seed):
        torch.manual_seed(seed)
        return [
            batch["id"].tolist()
            for batch in DataLoader(ReplayDataset(buffer, 4, batches=2, length=3), None, num_workers=2)
        ]

    assert epoch(1) == epoch(1) != epoch(2)


def test_workers_refuse_priorities_that_they_could_not_follow(buffer):
    buffer.sampler = dr.Prioritized()
    with pytest.raises(dr.InvalidInputError, match="frozen_priorities"):
        next(iter(DataLoader(ReplayDataset(buffer, 4), None, num_workers=1)))
    assert "weight" in next(
        iter(DataLoader(ReplayDataset(buffer, 4, frozen_priorities=True), None, num_workers=1))
    )


def test_prefetch_works_ahead_by_its_depth_and_no_further():
    counter, third_drawn = itertools.count(), threading.Event()

    def draw():
        if (number := next(counter)) == 2:
            third_drawn.set()
        return number

    with dr.prefetch(draw, depth=2) as numbers:
        assert next(numbers) == 0
        assert third_drawn.wait(60)
    assert next(counter) == 3
    assert list(numbers) == []


def test_prefetch_passes_on_an_error_in_its_place(buffer):
    batches = dr.prefetch(buffer.sample(n) for n in (1, 2, -1, 4))
    assert [len(next(batches)["id"]) for _ in range(2)] == [1, 2]
    with pytest.raises(dr.InvalidInputError, match="-1"):
        next(batches)
    assert list(batches) == []
    assert list(dr.prefetch(range(5))) == [0, 1, 2, 3, 4]


def test_a_dropped_prefetcher_ends_its_thread(buffer):
    before = set(threading.enumerate())
    batches = dr.prefetch(lambda: buffer.sample(4))
    (thread,) = set(threading.enumerate()) - before
    del batches
    gc.collect()
    thread.join(60)
    assert not thread.is_alive()


@pytest.mark.parametrize("convert", [torch.from_numpy, jnp.asarray], ids=["torch", "jax"])
def test_a_framework_array_is_stored_as_the_numpy_array_would_be(tmp_path, convert):
    values = np.arange(6, dtype=np.float32).reshape(2, 3)
    with dr.ReplayBuffer(tmp_path) as buffer:
        buffer.add(table=values)
        buffer.add(table=convert(values))
        stored = buffer.get(buffer.ids())["table"]
    assert stored.dtype == np.float32 and stored.tolist() == [values.tolist()] * 2


DEVICES = [
    "cpu",
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")),
]


@pytest.fixture
def cameras(tmp_path):
    """Each frame is filled with its step's number."""
    frames = np.arange(41, dtype=np.uint8).repeat(400 * 400).reshape(41, 400, 400)
    with dr.ReplayBuffer(tmp_path / "cameras") as buffer:
        buffer.extend(obs=frames[:-1], next_obs=frames[1:], action=np.arange(40))
        yield buffer


def draws_of(buffer):
    return [
        buffer.epoch(20),
        lambda: buffer.sample(32),
        lambda: buffer.sample_sequences(8, 4),
        lambda: buffer.sample(16, offsets={"obs": [0, 1], "action": [0, 1]}),
    ]


@pytest.mark.parametrize("device", DEVICES)
def test_the_loader_brings_any_draw_to_its_device(cameras, device):
    for source in draws_of(cameras):
        with DeviceLoader(source, device) as loader:
            batches = list(itertools.islice(loader, 5))
        assert len(batches) == (5 if callable(source) else 2)
        for batch in batches:
            assert batch["obs"].device.type == device
            assert (batch["obs"] == batch["action"][..., None, None]).all()


@pytest.mark.parametrize("side", [4, 400])
@pytest.mark.parametrize("device", DEVICES)
def test_batches_stay_right_while_the_device_lags_and_a_writer_evicts(tmp_path, device, side):
    """Each batch is dropped long before the device reads it, so memory that was reused early would show."""
    is_cuda, stop, drawn, seen = device == "cuda", threading.Event(), [], []
    frames = np.arange(251, dtype=np.uint8).repeat(side * side).reshape(251, side, side)
    weights = torch.ones((4096 if is_cuda else 8,) * 2, device=device)

    def write():
        buffer.extend(obs=frames[:-1], next_obs=frames[1:], action=np.arange(250))

    def keep_writing():
        while not stop.wait(0.02):
            write()

    def draw():
        drawn.append((batch := buffer.sample(32))["action"].copy())
        return batch

    with dr.ReplayBuffer(tmp_path, 300) as buffer, ThreadPoolExecutor() as pool:
        write()
        writing = pool.submit(keep_writing)
        try:
            with torch.cuda.stream(torch.cuda.Stream()) if is_cuda else nullcontext():
                with DeviceLoader(draw, device) as loader:
                    for batch in itertools.islice(loader, 500 if is_cuda else 20):
                        weights @ weights
                        images = torch.stack([batch["obs"], batch["next_obs"] - 1]).flatten(2)
                        seen.append(torch.cat([images.amin(2), images.amax(2), batch["action"][None]]))
                found = torch.stack(seen).cpu().numpy()
        finally:
            stop.set()
        writing.result()
    assert (found == np.array(drawn)[: len(found), None]).all()


def test_a_transfer_is_drawn_into_the_loader_s_own_memory(cameras, monkeypatch):
    """Without a GPU this is the most that can be run of that path: the memory is not really pinned."""
    blocks, stream = [], SimpleNamespace(device="cpu", synchronize=lambda: None)
    monkeypatch.setattr(
        helpers, "_pinned_bytes", lambda size: blocks.append(np.empty(size, np.uint8)) or blocks[-1]
    )
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)
    for source in draws_of(cameras):
        batches = map(lambda draw: draw(), itertools.repeat(source)) if callable(source) else source
        batch = contextvars.copy_context().run(helpers._transfer_next, batches, stream)
        assert batch["obs"].data_ptr() in [block.ctypes.data for block in blocks]


@pytest.mark.parametrize("device", DEVICES)
def test_text_varying_lengths_and_bfloat16_go_in_and_come_out(tmp_path, device):
    action = torch.tensor([0.5, 3.0], dtype=torch.bfloat16, device=device, requires_grad=True)
    with dr.ReplayBuffer(tmp_path, fields={"points": dr.Field((None,))}) as buffer:
        buffer.add(action=action, task="open", points=torch.ones(3, device=device))
        with DeviceLoader(lambda: buffer.sample(1), device) as loader:
            batches = [
                next(loader),
                to_torch(buffer.sample(1)),
                *DataLoader(ReplayDataset(buffer, 1, batches=1), None),
            ]
    for batch in batches:
        assert (batch["action"].dtype, batch["action"].tolist()) == (torch.bfloat16, [[0.5, 3]])
        assert batch["task"].tolist() == ["open"]
        assert (batch["points"]["values"].tolist(), batch["points"]["length"].tolist()) == ([[1, 1, 1]], [3])


def test_add_fetches_a_tensor_that_numpy_cannot_read(tmp_path):
    class Elsewhere(torch.Tensor):
        """Behaves as a tensor on a GPU does."""

        def __array__(self, *_, **__):
            raise TypeError("use Tensor.cpu() to copy the tensor to host memory first")

        def cpu(self):
            return self.as_subclass(torch.Tensor)

    with dr.ReplayBuffer(tmp_path) as buffer:
        for _ in range(2):
            buffer.add_batch(
                obs=torch.ones(1, 2).as_subclass(Elsewhere), env=torch.tensor([3]).as_subclass(Elsewhere)
            )
        assert buffer.get(buffer.ids())["obs"].tolist() == [[1, 1], [1, 1]]


def test_bfloat16_is_stored_as_such_and_widens_to_float32(tmp_path, monkeypatch):
    numbers = [1.5, -(2.0**100), 2.0**-100]
    with dr.ReplayBuffer(tmp_path / "a", fields={"wide": dr.Field(3)}) as buffer:
        for value in torch.tensor(numbers, dtype=torch.bfloat16), jnp.array(numbers, jnp.bfloat16):
            buffer.add(narrow=value, wide=value, reward=value[0])
        with pytest.raises(dr.InvalidInputError, match="bfloat16 cannot hold"):
            buffer.add(narrow=[0.1] * 3, wide=numbers, reward=0)
        stored = buffer.get(buffer.ids())
    assert (stored["narrow"].dtype, stored["wide"].dtype) == (jnp.bfloat16, np.float32)
    assert stored["narrow"].tolist() == stored["wide"].tolist() == [numbers] * 2
    monkeypatch.setitem(sys.modules, "ml_dtypes", None)
    settings._stack_and_schema.cache_clear()  # as in a new process
    with pytest.raises(dr.MissingExtraError, match="bfloat16"):
        dr.ReplayBuffer(tmp_path / "a")
    with dr.ReplayBuffer(tmp_path / "b") as buffer:
        buffer.add(value=torch.tensor(numbers, dtype=torch.bfloat16))
        assert buffer.fields["value"] == dr.Field(3, np.float32)
