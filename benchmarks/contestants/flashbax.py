"""Flashbax on the CPU: each call is compiled, donates the state and takes arrays already on the device.

The calls come from Python, as they do beside any environment that is not itself written in JAX.
"""

from functools import partial
from pathlib import Path
from typing import Any

import flashbax
import jax
import jax.numpy as jnp
import numpy as np

from diskreplay.nested import Batch, map_leaves

from ..workload import ALPHA, Case, history, live_steps, take, td_errors
from . import Setup

jax.config.update("jax_platforms", "cpu")
# Handing a call to another thread costs more than these calls take.
jax.config.update("jax_cpu_enable_async_dispatch", False)


def _create(case: Case, pairs: bool) -> Any:
    if case.length:
        return flashbax.make_trajectory_buffer(1, case.batch, case.length, 1, case.length, None, case.stored)
    shared = (case.stored, 2 * case.envs, case.batch or 1)
    options = {"priority_exponent": ALPHA} if case.prioritized else {}
    if pairs:
        make = flashbax.make_prioritised_flat_buffer if case.prioritized else flashbax.make_flat_buffer
        return make(*shared, add_sequences=True, add_batch_size=case.envs, **options)
    make = flashbax.make_prioritised_item_buffer if case.prioritized else flashbax.make_item_buffer
    return make(*shared, add_sequences=True, add_batches=True, **options)


def _setup(case: Case, pairs: bool) -> Setup:
    """With `pairs`, a step holds no `next_obs`: the buffer returns it together with the step after."""

    def timesteps(steps: Batch) -> Batch:
        """With axes (environments, time)."""
        kept = {name: value for name, value in steps.items() if name != "next_obs" or not pairs}
        return map_leaves(
            lambda leaf: jnp.asarray(np.reshape(leaf, (case.envs, -1, *leaf.shape[1:]))),
            take(kept, slice(len(steps["reward"]) // case.envs * case.envs)),
        )

    buffer = _create(case, pairs)
    steps = live_steps(case, timesteps)
    write = jax.jit(buffer.add, donate_argnums=0)
    state = jax.jit(buffer.init)(take(next(steps), (0, 0)))
    for chunk in history(case):
        state = write(state, timesteps(chunk))
    key, errors = jax.random.PRNGKey(0), jnp.asarray(td_errors(case))

    @jax.jit
    def draw(state: Any, key: jax.Array) -> Any:
        key, subkey = jax.random.split(key)
        return buffer.sample(state, subkey), key

    # Compiled together with the draw, the update is slower.
    @partial(jax.jit, donate_argnums=0)
    def update(state: Any, indices: jax.Array, errors: jax.Array) -> Any:
        return buffer.set_priorities(state, indices, errors)

    def add() -> None:
        nonlocal state
        state = write(state, next(steps))

    def sample() -> Any:
        nonlocal state, key
        batch, key = draw(state, key)
        if case.prioritized:
            state = update(state, batch.indices, errors)
        return batch

    return Setup(add, sample, wait=lambda: jax.block_until_ready((state, key)))


def setups(case: Case, folder: Path) -> dict[str, Setup]:
    if case.hindsight or case.n_step > 1:
        return {}
    if case.length:  # its sequences take no notice of where episodes end
        return {"trajectory buffer": _setup(case, pairs=True)} if case.cross_episodes else {}
    found = {"flat buffer": _setup(case, pairs=True)}
    if case.space.stack_axis is None:  # two whole stacks a step would take gigabytes more
        found["item buffer"] = _setup(case, pairs=False)
    return found
