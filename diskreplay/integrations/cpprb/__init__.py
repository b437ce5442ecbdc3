"""cpprb's buffers, with its signatures, shapes and counts, on disk. cpprb itself is not needed."""

from diskreplay.integrations.cpprb.buffers import PrioritizedReplayBuffer, ReplayBuffer
from diskreplay.integrations.cpprb.hindsight import HindsightReplayBuffer

__all__ = ["HindsightReplayBuffer", "PrioritizedReplayBuffer", "ReplayBuffer"]
