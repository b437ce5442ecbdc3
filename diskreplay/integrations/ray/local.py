"""Starting Ray on this machine so that it talks to no other."""

import os
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import ray
from ray._private import node, ray_constants


def _start_no_api_server(head: Any, **_: Any) -> None:
    head._webui_url = ""


@contextmanager
def loopback_only() -> Iterator[dict[str, Any]]:
    """Ray nodes that start inside this block stay on loopback and report nothing. Yields the head's options.

    Ray's own switches are not enough. With the dashboard and usage reporting off, its API server still asks
    the clouds' metadata addresses where it runs, and may report that reporting is off. So that server is
    not started. A Ray that has renamed what is patched here raises an error before any node starts.
    """
    with tempfile.TemporaryDirectory(prefix="ray-", ignore_cleanup_errors=True) as folder:
        environment = {
            "RAY_TMPDIR": folder,
            "RAY_AUTH_TOKEN": secrets.token_hex(32),  # or else Ray leaves one in the home folder
            "RAY_USAGE_STATS_ENABLED": "0",
            ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0",  # or else a node takes its outward address
        }
        with (
            patch.dict(os.environ, environment),
            patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),  # read when Ray was imported
            patch.object(node.Node, "start_api_server", _start_no_api_server),
        ):
            yield {"include_dashboard": False, "resources": {"TPU": 0}}  # TPUs are looked up in metadata too


@contextmanager
def local_ray(**options: Any) -> Iterator[None]:
    """Run the block on a new one-node Ray, under `loopback_only`. The options go to `ray.init`."""
    with loopback_only() as head, ray.init(address="local", **head | options):
        yield
