"""What a buffer costs in disk, memory and waiting, against the project's limits."""
