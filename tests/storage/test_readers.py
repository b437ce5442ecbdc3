"""Readers beside a writer: in processes and threads, through fork() and pickling, and on other storage."""

import pickle
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import numpy as np
import pytest
from crash_contents import Content, check_content, check_folder, read_content
from crash_steps import SAMPLERS, check_rows, open_buffer
from crash_workload import Workload, any_sampler, warm_up
from mounts import read_only_view
from numbered_steps import files_under
from processes import CHILDREN, needs_posix, needs_proc

import diskreplay as dr

PATIENCE = 120


@pytest.fixture(scope="module", autouse=True)
def warm_kernels(tmp_path_factory):
    warm_up(tmp_path_factory.mktemp("warm") / "b")


@pytest.fixture
def run(tmp_path):
    with open_buffer(tmp_path / "b", dr.Prioritized(), seed=1, flush_interval=0.01) as buffer:
        workload = Workload(buffer, Content(), np.random.default_rng(0), 0)
        workload.make(*["extend"] * 6, "update_priorities")
        yield workload


@contextmanager
def in_child(function, *arguments):
    """Yields a pipe to a child that runs `function(pipe, *arguments)`."""
    ours, theirs = CHILDREN.Pipe()
    child = CHILDREN.Process(target=function, args=(theirs, *arguments))
    child.start()
    theirs.close()
    try:
        yield ours
        child.join(PATIENCE)
        assert child.exitcode == 0
    finally:
        child.kill()


def write_and_wait(pipe, path):
    buffer = open_buffer(path, dr.Prioritized(), flush_interval=None)
    workload = Workload(buffer, Content(), np.random.default_rng(0), 0)
    workload.make(
        *["extend"] * 6, "checkpoint", "extend", "discard_episode", "add_batch", "update_priorities"
    )
    pipe.send(workload.content)
    pipe.recv()


def killed_writer(path):
    """Leave a buffer with unflushed rows and priorities, and return what it holds."""
    ours, theirs = CHILDREN.Pipe()
    child = CHILDREN.Process(target=write_and_wait, args=[theirs, path])
    child.start()
    theirs.close()
    content = ours.recv()
    child.kill()
    child.join()
    return content


def test_a_reader_opened_before_the_first_write_follows_everything(tmp_path):
    rng, content, serial = np.random.default_rng(0), Content(), 0
    open_buffer(tmp_path / "b").close()
    readers = [open_buffer(tmp_path / "b", sampler, mode="r") for sampler in SAMPLERS[:4]]
    for _ in range(3):
        with open_buffer(tmp_path / "b", any_sampler(rng)) as writer:
            workload = Workload(writer, content, rng, serial)
            for _ in range(60):
                workload.make(None)
                reader = readers[rng.integers(len(readers))]
                assert read_content(reader, with_checkpoints=False).serials == workload.content.serials
                assert reader.checkpoints == writer.checkpoints
        content, serial = workload.content, workload.serial


def keep_reading(pipe, path, sampler, reopens):
    reader, batches = open_buffer(path, sampler, mode="r"), 0
    pipe.send("reading")
    while not pipe.poll() or not batches:
        if reopens:
            reader = open_buffer(path, sampler, mode="r")
        with suppress(dr.NotEnoughDataError):
            check_rows(reader.sample(32))
            check_rows(reader.sample_sequences(4, 2))
            batches += 1
    pipe.send(read_content(reader, with_checkpoints=False).serials)


@pytest.mark.parametrize("seed", range(3))
def test_other_processes_read_only_true_rows_whatever_the_writer_does(run, seed):
    run.rng, path, sampler = np.random.default_rng(seed), run.buffer.path, SAMPLERS[3 * seed % 5]
    with (
        in_child(keep_reading, path, sampler, False) as one,
        in_child(keep_reading, path, sampler, True) as two,
    ):
        assert one.recv() == two.recv() == "reading"
        run.make(*[None] * 250, "extend", "extend")
        for pipe in (one, two):
            pipe.send("stop")
            assert pipe.recv() == run.content.serials


def test_a_reader_keeps_its_priorities_to_itself(run):
    writer, ids = run.buffer, run.buffer.ids()
    before = writer.priorities(ids)
    with dr.ReplayBuffer(writer.path, mode="r", sampler=dr.Prioritized(alpha=1)) as reader:
        np.testing.assert_equal(reader.priorities(ids), before)
        reader.update_priorities(ids[0], 1e12)
        np.testing.assert_equal(writer.priorities(ids), before)
        writer.update_priorities(ids[1], 1e15)
        assert (reader.sample(50)["id"] == ids[0]).all()
    assert writer.max_priority == 1e15


def test_a_killed_buffer_reads_and_forks_from_read_only_storage(tmp_path):
    content = killed_writer(tmp_path / "b")
    with read_only_view(tmp_path / "b", tmp_path / "view") as view:
        for sampler in SAMPLERS:
            check_folder(view, [content], sampler, {})
        with dr.ReplayBuffer(view, mode="r") as reader:
            with reader.fork(tmp_path / "fork") as fork:
                assert read_content(fork).serials == content.serials
            with pytest.raises(dr.StorageError, match="Read-only"):
                reader.checkpoint("new")
        with pytest.raises(dr.StorageError, match="Read-only"):
            dr.ReplayBuffer(view)


def test_a_derived_folder_lost_before_the_first_flush_is_made_again(tmp_path):
    with dr.ReplayBuffer(tmp_path / "b", flush_interval=None) as buffer:
        buffer.extend(step=np.arange(5))
        shutil.copytree(buffer.path, tmp_path / "cut", ignore=shutil.ignore_patterns("episodes", "forward"))
    with dr.ReplayBuffer(tmp_path / "cut") as recovered:
        assert recovered.episodes[0]["step"].tolist() == [0, 1, 2, 3, 4]
    assert dr.verify(tmp_path / "cut") == []


def test_reading_a_killed_buffer_changes_no_file(tmp_path):
    content = killed_writer(tmp_path / "b")
    before = files_under(tmp_path / "b")
    with open_buffer(tmp_path / "b", dr.Prioritized(), mode="r") as reader:
        assert read_content(reader) == content
        reader.update_priorities(reader.ids(), 5.0)
    assert files_under(tmp_path / "b") == before


@pytest.mark.skipif(sys.platform != "linux", reason="it needs GNU cp")
@pytest.mark.parametrize("command", ["cp -r", "cp -a --sparse=always", "cp -al"])
def test_a_folder_copied_after_a_kill_opens_whole_and_leaves_the_original_alone(tmp_path, command):
    content = killed_writer(tmp_path / "b")
    before = files_under(tmp_path / "b")
    subprocess.run([*command.split(), tmp_path / "b", tmp_path / "copy"], check=True)
    with open_buffer(tmp_path / "copy", dr.Prioritized()) as copy:
        check_content(read_content(copy), [content])
        workload = Workload(copy, content, np.random.default_rng(1), 10_000)
        workload.make("update_priorities", "update", "extend", "extend", "resize", "restore")
        with dr.ReplayBuffer(tmp_path / "b", mode="r") as original:
            assert read_content(original) == content
        assert not dr.describe(tmp_path / "b")["writer_live"]
    assert files_under(tmp_path / "b") == before
    shutil.rmtree(tmp_path / "b")
    check_folder(tmp_path / "copy", [workload.content], dr.Prioritized(), {})


def test_threads_add_sample_flush_and_checkpoint_at_once(run):
    buffer = run.buffer

    def learn():
        while not adding.done():
            batch = buffer.sample(16)
            check_rows(batch)
            buffer.update_priorities(batch["id"], 2.0)

    def keep_house():
        rng = np.random.default_rng(0)
        while not adding.done():
            buffer.flush()
            buffer.sampler = any_sampler(rng)
            if rng.random() < 0.1:
                buffer.checkpoint("latest", overwrite=True)

    with ThreadPoolExecutor(4) as pool:
        adding = pool.submit(run.make, *["add", "extend", "add_batch"] * 150)
        for job in [adding, *map(pool.submit, (learn, keep_house, keep_house))]:
            job.result(PATIENCE)
    assert read_content(buffer).serials == run.content.serials
    buffer.close()
    assert dr.verify(buffer.path) == []


def act_as_worker(pipe, buffer):
    assert buffer.read_only
    with pytest.raises(dr.ReadOnlyError, match="fork"):
        buffer.add(x=1)
    pipe.send(buffer.sample(32)["id"].tolist())
    buffer.update_priorities(buffer.ids(), 3.0)
    pipe.recv()
    pipe.send(read_content(buffer).serials)
    buffer.close()


@pytest.mark.parametrize("cross", [lambda buffer: buffer, lambda buffer: pickle.loads(pickle.dumps(buffer))])
def test_a_buffer_in_a_worker_is_a_reader_with_its_own_draws(run, cross):
    buffer = run.buffer
    with in_child(act_as_worker, cross(buffer)) as one, in_child(act_as_worker, cross(buffer)) as two:
        assert len({tuple(ids) for ids in (one.recv(), two.recv(), buffer.sample(32)["id"])}) == 3
        run.make("add_batch")
        for pipe in (one, two):
            pipe.send("go on")
            assert pipe.recv() == run.content.serials
    run.make("extend")
    check_content(read_content(buffer), [run.content])
    assert dr.describe(buffer.path)["writer_live"]


@needs_posix
def test_a_forked_child_does_not_keep_the_writers_lock(run):
    with in_child(lambda pipe: pipe.recv()) as pipe:
        run.buffer.close()
        with dr.ReplayBuffer(run.buffer.path) as reopened:
            assert len(reopened) == len(run.content.serials)
        pipe.send("done")


@needs_posix
def test_a_fork_while_another_thread_is_inside_a_call_does_not_hang(run):
    with ThreadPoolExecutor(1) as pool:
        adding = pool.submit(run.make, *["extend", "flush"] * 30)
        while not adding.done():
            with in_child(lambda _: check_rows(run.buffer.sample(8))):
                pass
        adding.result()


@needs_proc
@pytest.mark.parametrize("order", ["arrival", "episode"])
def test_a_forked_child_lets_go_of_the_shards_and_can_finish_a_scan(run, order):
    def report(pipe):
        with open("/proc/self/maps") as maps:
            pipe.send(
                [
                    line
                    for line in maps
                    if str(run.buffer.path) in line and "/cursor/" not in line and "/control/" not in line
                ]
            )
        pipe.send([piece["id"].tolist() for piece in scan])

    run.buffer.close()  # and open it again, so that no flush is in the middle of unmapping evicted shards
    with open_buffer(run.buffer.path, dr.Prioritized(), flush_interval=None) as buffer:
        scan = buffer.scan(order=order, batch_size=2)
        next(scan)
        with in_child(report) as pipe:
            assert pipe.recv() == []
            assert pipe.recv() == [piece["id"].tolist() for piece in scan] != []
