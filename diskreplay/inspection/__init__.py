"""Look inside a buffer: statistics, episode listings, pictures and a report. Nothing here writes to it."""
