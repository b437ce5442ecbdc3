import os

import pytest

# Tests run side by side and start processes of their own, so each keeps to one thread.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


@pytest.fixture(autouse=True)
def ordinary_priority():
    """Run as root, the AV1 encoder gives its caller real-time priority, which would starve other tests."""
    yield
    if hasattr(os, "sched_setscheduler") and os.sched_getscheduler(0) in (os.SCHED_FIFO, os.SCHED_RR):
        os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))


def pytest_collection_modifyitems(items):
    """Ray's tests go last: once a process has run Ray, its forked children can crash inside Ray."""
    items.sort(key=lambda item: item.path.name == "test_ray_shards.py")
