"""The scheduler: queues, pages, the prefix cache and plans. Its `core` does no I/O."""
