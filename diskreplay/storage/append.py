"""The kernel that adds steps. It first plans the whole call, changing nothing, and only then writes."""

import ctypes
import time

from .checksum import LINK_BYTES, block_length, checksums
from .frames import differ, frame_in, store_frames
from .inputs import INEXACT, as_inputs, as_node, locate
from .ledger import cut_episode, enter_row, evict_excess, publish
from .native import (
    LARGE_JOB_BYTES,
    compare,
    copy,
    data_of,
    doubles,
    helper,
    int32s,
    kernel,
    local,
    nanoseconds,
    octets,
    regain_gil,
    release_gil,
    viewer,
    words,
)
from .records import (
    ENDS_EPISODE,
    ENV_SHIFT,
    LEVEL_SHIFT,
    MAX_INT32,
    NEXT_KEY,
    NO_NEXT,
    OBS_KEY,
    REWARDED,
    TERMINATED,
    TRUNCATED,
    Address,
    Link,
    LogRecord,
    Record,
    record,
)
from .rows import (
    LEAF_BYTES,
    as_column,
    as_leaf,
    as_link,
    as_log,
    as_store,
    cell,
    find_frames,
    link_of,
)

# How a call's leading axis is read.
ONE_STEP, ACROSS_ENVS, ALONG_TIME = range(3)

# Outcomes, beside INEXACT and a number of steps added.
NEEDS_ROOM, REPEATED_ENV, TOO_MANY_CUTS, WRONG_COUNT, FAULT = range(-2, -7, -1)

# A planned step is its link's flags, and these.
STARTS, _MISMATCHED = 64, 128
_REALTIME = time.CLOCK_REALTIME


@record
class Env(Record):
    last: int  # its last row, or -1
    step: int  # the number of its next step, or 0 if its episode has ended
    cuts: int  # how many steps running did not continue the one before
    call: int  # the last call that named it


@record
class WriterRecord(Record):
    log: Address
    inputs: Address
    sources: Address  # for each leaf, the Node of its value and that of its part of obs
    terminated: Address  # Nodes, or 0
    truncated: Address
    has_next: Address
    reward: Address
    reward_width: int
    reward_is_float: int
    step_bytes: int
    envs: Address
    env_room: int
    envs_seen: int
    cut_limit: int
    calls: int
    plan: Address  # a byte for each step of the call
    plan_room: int
    planned: int  # set to go on with the last plan, after making room for it
    reviewed: int  # set to stop after planning, as if for room
    frames: Address  # scratch for two frames
    # The arguments that few calls have: arrays with a value for each step, or 0.
    env_ids: Address
    priorities: Address
    episode_ends: Address
    argument_count: int
    # What a call needs, or the environment that it failed on.
    need_rows: int
    need_keyframes: int
    need_episodes: int
    need_envs: int
    failed_env: int


as_env = viewer(Env)
as_writer = viewer(WriterRecord)
_ENV_BYTES = ctypes.sizeof(Env)


@helper
def _env_id(writer: WriterRecord, axis: int, env: int, index: int) -> int:
    if axis != ACROSS_ENVS:
        return env
    return words(data_of(writer.env_ids))[index] if writer.env_ids else index


@helper
def _is_cut_after(writer: WriterRecord, index: int) -> bool:
    return writer.episode_ends != 0 and octets(data_of(writer.episode_ends))[index] != 0


@helper
def _flags(writer: WriterRecord, index: int) -> int:
    flags = 0
    if writer.terminated and octets(as_node(writer.terminated).found)[index]:
        flags |= TERMINATED
    if writer.truncated and octets(as_node(writer.truncated).found)[index]:
        flags |= TRUNCATED
    if writer.has_next and not octets(as_node(writer.has_next).found)[index]:
        flags |= NO_NEXT
    if writer.reward:
        node, width = as_node(writer.reward), writer.reward_width
        if width == 4 and node.size == 1:  # the usual reward, without the loops
            return flags | (
                REWARDED if int32s(node.found)[index] & (MAX_INT32 if writer.reward_is_float else -1) else 0
            )
        for number in range(index * node.size, (index + 1) * node.size):
            value = octets(node.found + number * width)
            bits = value[width - 1] & (0x7F if writer.reward_is_float else 0xFF)  # -0.0 is no reward
            for byte in range(width - 1):
                bits |= 0 + value[byte]
            flags |= REWARDED if bits else 0
    return flags


@helper
def _compare(writer: WriterRecord, log: LogRecord, index: int, previous: int) -> int:
    """Which keyframes a step needs. It follows row `previous` if that is below the head, and else the step
    before it in this call; with -1, nothing."""
    flags, frames = 0, local()
    for number in range(log.leaf_count):
        leaf = as_leaf(log.leaves + number * LEAF_BYTES)
        if not leaf.keyframes:
            continue
        frame, size = leaf.frame_bytes, leaf.depth * leaf.frame_bytes
        next_obs = as_node(words(writer.sources)[2 * number]).found + index * size
        obs = as_node(words(writer.sources)[2 * number + 1]).found + index * size
        if leaf.depth == 1:
            before = cell(leaf.column, previous) if 0 <= previous < log.head else next_obs - size
            if previous < 0 or differ(obs, before, size):
                flags |= OBS_KEY
            continue
        stored = 0 <= previous < log.head and find_frames(log, leaf, previous, 1, frames)
        if not stored and (previous < log.head or compare(obs, next_obs - size, size)):
            flags |= OBS_KEY
        for position in range(leaf.depth):
            seen = frame_in(leaf, obs, position, writer.frames)
            if stored and compare(seen, words(frames)[position], frame):
                flags |= OBS_KEY
            if position and compare(
                seen, frame_in(leaf, next_obs, position - 1, writer.frames + frame), frame
            ):
                flags |= NEXT_KEY
    return flags


@helper
def _plan(writer: WriterRecord, log: LogRecord, axis: int, env_id: int, count: int) -> int:
    writer.calls += 1
    keyframes, episodes = log.keyframes, log.episodes
    # Sharing with a row further back than this would keep too much that is evicted.
    max_back = max(1024, 16 * max(writer.envs_seen, count if axis == ACROSS_ENVS else 0))
    previous, step, cuts = -1, 0, 0
    for index in range(count):
        row = log.head + index
        if axis != ALONG_TIME or index == 0:
            writer.failed_env = _env_id(writer, axis, env_id, index)
            env = as_env(writer.envs + writer.failed_env * _ENV_BYTES)
            if env.call == writer.calls:
                return REPEATED_ENV
            env.call, cuts, step = writer.calls, env.cuts, env.step
            previous = env.last if step and env.last >= max(log.tail, row - MAX_INT32) else -1
        flags = _flags(writer, index) | _compare(writer, log, index, previous if step < MAX_INT32 else -1)
        if previous < 0 or step == MAX_INT32:
            flags |= STARTS
        elif flags & OBS_KEY:
            flags |= STARTS | _MISMATCHED
            cuts += 1
            if cuts >= writer.cut_limit:
                return TOO_MANY_CUTS
        else:
            cuts = 0
            if row - previous > max_back and log.depth:
                flags |= OBS_KEY
        octets(writer.plan)[index] = flags
        keyframes += (flags & OBS_KEY) + ((flags & NEXT_KEY) >> 1)
        episodes += flags & STARTS != 0
        step = 1 if flags & STARTS else step + 1
        previous = -1 if flags & ENDS_EPISODE or _is_cut_after(writer, index) else row
    writer.need_keyframes, writer.need_episodes = keyframes, episodes
    return 0


@helper
def _link_to_episode(log: LogRecord, link: Link, previous: int) -> None:
    before = link_of(log, previous)
    link.step, link.episode = before.step + 1, before.episode
    level, target = (before.tag >> LEVEL_SHIFT) & 31, previous - before.jump
    link.jump = link.back
    if level and target >= log.tail:
        skipped = link_of(log, target)
        distance = log.head - target + skipped.jump
        if (skipped.tag >> LEVEL_SHIFT) & 31 == level and distance <= MAX_INT32:
            link.jump = distance
            link.tag |= (level + 1) << LEVEL_SHIFT
            return
    link.tag |= 1 << LEVEL_SHIFT


@helper
def _write_link(writer: WriterRecord, log: LogRecord, link: Link, env_id: int, index: int) -> None:
    """Write the link and keyframes of the row at the head."""
    env, flags = as_env(writer.envs + env_id * _ENV_BYTES), 0 + octets(writer.plan)[index]
    link.back = log.head - env.last if env.last >= max(log.tail, log.head - MAX_INT32) else 0
    link.tag, link.keyframe = (flags & (STARTS - 1)) | (env_id << ENV_SHIFT), log.keyframes
    if flags & STARTS:
        link.jump, link.step, link.episode = 0, 0, log.episodes
        env.cuts += flags & _MISMATCHED != 0
    else:
        _link_to_episode(log, link, env.last)
        env.cuts = 0
    writer.envs_seen += env.last < 0
    env.last, env.step = (
        log.head,
        0 if flags & ENDS_EPISODE or _is_cut_after(writer, index) else link.step + 1,
    )
    for number in range(log.leaf_count if flags & (OBS_KEY | NEXT_KEY) else 0):
        leaf, keyframe = as_leaf(log.leaves + number * LEAF_BYTES), log.keyframes
        for of_next in range(2 if leaf.keyframes else 0):
            if flags & (NEXT_KEY if of_next else OBS_KEY):
                values = as_node(words(writer.sources)[2 * number + 1 - of_next]).found
                store_frames(
                    leaf, values + index * leaf.depth * leaf.frame_bytes, 0, cell(leaf.keyframes, keyframe)
                )
                keyframe += 1


@helper
def _write(writer: WriterRecord, log: LogRecord, axis: int, env_id: int, count: int) -> None:
    now, sums, start = nanoseconds(_REALTIME) * 1e-9, local(), log.head
    stamp_words = as_column(log.stamps).row_bytes >> 3
    while log.head < start + count:
        row, first = log.head, log.head - start
        length = block_length(log, row, start + count)
        links, stamps = cell(log.links, row), doubles(cell(log.stamps, row))
        for offset in range(length):
            index = first + offset
            _write_link(
                writer, log, as_link(links + offset * LINK_BYTES), _env_id(writer, axis, env_id, index), index
            )
            stamps[offset * stamp_words] = now
            if stamp_words > 1:
                stamps[2 * offset + 1] = (
                    doubles(data_of(writer.priorities))[index] if writer.priorities else -1.0
                )
            enter_row(log)
            if _is_cut_after(writer, index):
                cut_episode(log, log.head - 1)
        for number in range(log.leaf_count):
            leaf = as_leaf(log.leaves + number * LEAF_BYTES)
            size, target = leaf.depth * leaf.frame_bytes, cell(leaf.column, row)
            values = as_node(words(writer.sources)[2 * number]).found + first * size
            if leaf.depth == 1:
                copy(target, values, length * size)
            else:
                for offset in range(length):
                    store_frames(
                        leaf, values + offset * size, leaf.depth - 1, target + offset * leaf.frame_bytes
                    )
        checksums(log, row, length, log.keyframes, sums)
        for offset in range(length):
            as_link(links + offset * LINK_BYTES).check = words(sums)[offset]


@kernel
def append(address: Address, call: Address, axis: int, env: int) -> int:
    """Add the steps in a dict of values. With `env_ids`, `env` is the largest of them."""
    writer = as_writer(address)
    log, planned = as_log(writer.log), writer.planned
    writer.planned = 0
    count = locate(as_inputs(writer.inputs), call, int(axis != ONE_STEP))
    if count == INEXACT:
        return INEXACT
    if writer.argument_count >= 0 and writer.argument_count != count:
        writer.need_rows = count
        return WRONG_COUNT
    writer.need_rows = log.head + count
    writer.need_envs = count if axis == ACROSS_ENVS and not writer.env_ids else env + 1
    if count > writer.plan_room or writer.need_envs > writer.env_room:
        writer.need_keyframes = writer.need_episodes = -1
        return NEEDS_ROOM
    thread = release_gil() if count * writer.step_bytes > LARGE_JOB_BYTES else 0
    outcome = 0 if planned else _plan(writer, log, axis, env, count)
    if as_store(log.store).fault:
        outcome = FAULT
    elif outcome == 0:
        outcome, store = NEEDS_ROOM, as_store(log.store)
        is_current = words(store.revision_cell)[0] == store.revision  # or else the capacity may have grown
        if (
            (planned or (is_current and not writer.reviewed))
            and writer.need_rows <= log.row_room
            and writer.need_keyframes <= log.key_room
            and writer.need_episodes <= log.episode_room
        ):
            _write(writer, log, axis, env, count)
            evict_excess(log)
            publish(writer.log)
            outcome = count
    if thread:
        regain_gil(thread)
    return outcome
