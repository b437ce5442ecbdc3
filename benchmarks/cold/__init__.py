"""Sampling real Atari frames from files larger than memory."""
