"""The scheduler: queues, pages, the prefix cache and plans. Only `service` does I/O."""
