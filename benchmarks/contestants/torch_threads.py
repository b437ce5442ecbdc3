"""PyTorch's thread pool speeds up large copies and can slow small ones a hundredfold, so both are timed."""

from dataclasses import replace
from functools import partial

import torch

from . import Setup

_DEFAULT_THREADS = torch.get_num_threads()


def thread_counts(label: str, setup: Setup) -> dict[str, Setup]:
    return {
        f"{label}, threads={count}": replace(setup, begin=partial(torch.set_num_threads, count))
        for count in sorted({1, _DEFAULT_THREADS})
    }
