"""The record command: fill a buffer from a Gymnasium environment."""

from contextlib import closing, nullcontext
from json import JSONDecodeError, loads
from typing import Annotated, Any

import typer

import diskreplay as dr
from diskreplay.errors import InvalidInputError
from diskreplay.inspection.wording import counted

from .options import BufferPath, Json, Overwrite, examples
from .output import print_result, progress

app = typer.Typer()


@app.command(
    epilog=examples(
        "record CartPole-v1 runs/cartpole --steps 50000 --envs 8",
        """record ALE/Pong-v5 runs/pong --compress zstd --env-kwargs '{"grayscale": false}'""",
        "record gymnasium_robotics:FetchReach-v4 runs/fetch --append",
    )
)
def record(
    env_id: Annotated[
        str, typer.Argument(metavar="ENV_ID", help="A Gymnasium id, or MODULE:ID.", show_default=False)
    ],
    path: BufferPath,
    steps: Annotated[int, typer.Option(min=1, help="Stop once this many are added.")] = 10_000,
    envs: Annotated[int, typer.Option(min=1, help="Environments that step together.")] = 1,
    seed: Annotated[int | None, typer.Option(min=0, help="For the environments and the actions.")] = None,
    capacity: Annotated[int | None, typer.Option(min=1, help="[default: keep everything]")] = None,
    frame_stack: Annotated[
        int | None, typer.Option(min=2, help="The observations are stacks of this many. [default: Atari's]")
    ] = None,
    compress: Annotated[
        str | None,
        typer.Option(metavar="none|zstd|jpeg[:QUALITY]", help="How to store wide arrays or images."),
    ] = None,
    env_kwargs: Annotated[str, typer.Option(metavar="JSON", help="Arguments for the environment.")] = "{}",
    append: Annotated[
        bool, typer.Option("--append", help="Write in place, so that it can be watched or stopped early.")
    ] = False,
    overwrite: Overwrite = False,
    json: Json = False,
) -> None:
    """Fill a buffer with random play, to try things out."""
    from diskreplay.integrations.gymnasium import VectorRecorder

    if append and overwrite:
        raise typer.BadParameter("--append keeps the buffer and --overwrite replaces it: choose one")
    with (
        closing(_make_envs(env_id, envs, env_kwargs)) as vector_env,
        nullcontext(path) if append else dr.staged(path, overwrite=overwrite) as folder,
        dr.ReplayBuffer(
            folder, capacity, frame_stack=frame_stack or _atari_stack(vector_env), compress=compress
        ) as buffer,
        progress("Recording") as report,
    ):
        recorder = VectorRecorder(vector_env, buffer)
        recorder.action_space.seed(seed)
        recorder.reset(seed=seed)
        before = buffer.stats()["added"]
        while (added := buffer.stats()["added"] - before) < steps:
            report(added, steps)
            recorder.step(recorder.action_space.sample())
        length, episodes = len(buffer), len(buffer.episodes)
    line = f"Recorded {counted(added, 'step')}. {path} holds {length:,}, in {counted(episodes, 'episode')}."
    print_result(json, {"path": path, "added": added, "length": length, "episodes": episodes}, line)


def _make_envs(env_id: str, count: int, env_kwargs: str) -> Any:
    import gymnasium as gym  # importing the recorder has reported a missing extra

    try:
        arguments = loads(env_kwargs)
    except JSONDecodeError:
        arguments = None
    if not isinstance(arguments, dict):
        raise typer.BadParameter(f'--env-kwargs is {env_kwargs}; expected a JSON object such as {{"g": 9.8}}')
    try:
        return gym.make_vec(f"ale_py:{env_id}" if env_id.startswith("ALE/") else env_id, count, **arguments)
    except (gym.error.Error, ImportError, TypeError) as error:
        raise InvalidInputError(f"Gymnasium cannot make {env_id}: {error}") from error


def _atari_stack(vector_env: Any) -> dr.FrameStack | None:
    """ale-py's vector environment stacks frames by itself, on the first axis."""
    length = vector_env.single_observation_space.shape[0] if hasattr(vector_env.unwrapped, "ale") else 1
    return dr.FrameStack(length, axis=0) if length > 1 else None
