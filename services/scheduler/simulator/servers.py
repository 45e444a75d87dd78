"""Random servers: their pools, layouts and drafters."""

from dataclasses import replace
from random import Random

from outrider.protocol.control import WindowCache, window_pages
from outrider.protocol.drafters import Speculation
from outrider.scheduler.limits import Limits


def random_limits(random: Random) -> Limits:
    page_size = random.choice([1, 1, 2, 3, 16, 64])
    limits = Limits(
        pages=max(1, random.choice([24, 70, 130, 130, 250, 2000]) // page_size),
        page_size=page_size,
        context_length=random.choice([40, 128, 128]),
        vocab_size=random.choice([8, 50]),
        max_running=random.choice([1, 3, 8, 32]),
        chunk_tokens=random.choice([1, 7, 32, 512]),
        depth=random.choice([1, 2, 2]),
        prefix_cache=random.random() < 0.8,
        recorded_sizes=random.choice([(), (1, 2, 4), (8,)]),
        trim_tokens=random.choice([1, 20]),
        speculation=_random_speculation(random),
        groups=random.choice([1, 1, 2, 3]),
        replicas=random.choice([1, 1, 1, 2]),
        group_ranks=random.choice([1, 2]),
    )
    windows = []
    for window in random.sample([1, 2, 5, 17, 70], random.choice([0, 0, 1, 1, 2])):
        rows = limits.max_running * random.choice([1, 1, 4])
        pages = window_pages(
            window + limits.speculation.window_margin, page_size, rows, limits.chunk_tokens
        )
        windows.append(WindowCache(pages, 1, window))
    return replace(limits, windows=tuple(windows))


def _random_speculation(random: Random) -> Speculation:
    most = random.choice([0, 0, 1, 3, 7])
    rewind = random.choice([0, 1, most]) if most else 0
    return Speculation((1,) * most, rewind, adaptive=most > 0 and random.random() < 0.5)
