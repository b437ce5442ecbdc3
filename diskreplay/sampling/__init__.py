"""Choosing rows and assembling them into batches."""
