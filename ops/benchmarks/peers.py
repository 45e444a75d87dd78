"""What a peer process is asked, and what it answers. It needs only the standard library.

A peer is started with a checkpoint folder and a thread count. For each line of input it generates
greedily from the prompts, and prints the seconds that took under its fastest setting.
"""

import json
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, slots=True)
class Task:
    shared: list[int]  # Precedes every prompt, and may be computed once.
    prompts: list[list[int]]  # All of one length.
    output_tokens: int


def answer_tasks(open_peer: Callable[[Path, int], Callable[[Task], float]]) -> None:
    measure = open_peer(Path(sys.argv[1]), int(sys.argv[2]))
    for line in sys.stdin:
        print(measure(Task(**json.loads(line))), flush=True)
