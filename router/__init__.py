"""The front doors, the queue, and every move between workers."""
