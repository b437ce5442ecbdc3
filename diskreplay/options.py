"""The arguments of an open that are not stored, and their checks."""

from dataclasses import dataclass, replace

from .arguments import check_number, check_whole
from .errors import InvalidInputError
from .limiter import RateLimit
from .sampling.hindsight import Hindsight
from .sampling.samplers import Sampler


@dataclass
class Options:
    """The settings that belong to the program."""

    sampler: Sampler
    hindsight: Hindsight | None
    n_step: int
    gamma: float
    min_size: int
    writer: str | None
    limiter: RateLimit | None
    allow_cuts: bool
    flush_interval: float | None

    def __post_init__(self) -> None:
        kinds = {
            "sampler": Sampler,
            "hindsight": Hindsight | None,
            "writer": str | None,
            "limiter": RateLimit | None,
        }
        for name, kind in kinds.items():
            if not isinstance(value := getattr(self, name), kind):
                raise InvalidInputError(f"{name}: got {value!r}, expected an instance of {kind}")
        self.n_step = check_whole("n_step", self.n_step, 1)
        self.min_size = check_whole("min_size", self.min_size)
        self.gamma = check_number("gamma", self.gamma, 0, 1)
        if self.flush_interval is not None:
            check_number("flush_interval", self.flush_interval, 1e-3, 1e6)

    def for_reader(self) -> Options:
        return replace(self, writer=None, limiter=None)
