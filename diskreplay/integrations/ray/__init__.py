"""One buffer across the machines of a Ray cluster."""

from diskreplay.errors import require

require("ray", "ray")

from .local import local_ray, loopback_only  # noqa: E402
from .sharded import ShardedBuffer  # noqa: E402

__all__ = ["ShardedBuffer", "local_ray", "loopback_only"]
