"""Finding damage in a buffer, and repairing it."""
