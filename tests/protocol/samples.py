"""One message of each type. `python -m tests.protocol.samples` writes a new version's bytes."""

from pathlib import Path

import numpy as np

from outrider.protocol import VERSION, control, experts, outputs, requests, steps
from outrider.protocol.base import int32
from outrider.protocol.codec import encode
from outrider.protocol.scores import Scores

GOLDEN = Path(__file__).with_name(f"version{VERSION}.msgpack")

TRACE = {"traceparent": "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"}
PROCESS = control.Process(control.Role.WORKER, 3, 4242)
SAMPLING = requests.Sampling(2**62, 0.5, 40, 0.75, 0.125, 1.5, 0.25, -0.25, 2)
RULES = requests.OutputRules(64, (2, 7), ("终", "\n\n"), False, True, True)
DELIVERED = requests.Delivered(int32([11, 12]), 5)
SCORES = Scores(
    int32([5, 6, 7]),
    np.array([-0.5, -1, -2], np.float32),
    int32([2, 0, 0]),
    int32([5, 9]),
    np.array([-0.5, -3], np.float32),
)
WIDE = np.array([1, 2**40], np.int64)
SUBMIT = requests.Submit(
    9, 1, int32([1, 2, 3]), 1, SAMPLING, RULES, DELIVERED, (0, 1), "salt", TRACE
)
PLAN = steps.Plan(
    steps.Header(7, 8, 1, 1, 4, False, (steps.Pass((6, 0)), steps.Pass((3, 0))), TRACE),
    int32([4]),
    (steps.Admit(1, 2, int32([1, 2, 3]), 3, 2, 1, SAMPLING, TRACE),),
    (steps.Pages(int32([1]), int32([0]), int32([17])),),
    (steps.Chunk(1, 1, 2, 1, 1, True),),
    int32([2, 3]),
)
STATES = [
    outputs.Running(),
    outputs.StoppedByToken(2),
    outputs.StoppedByString("终"),
    outputs.ReachedLength(),
    outputs.Aborted(),
    outputs.Failed("why"),
]
LOGPROBS = (outputs.Logprob(5, -0.5, ((5, -0.5), (9, -3.0))),)
USAGE = outputs.Usage(1, 2, 3, 4, 5, 6, 7)
COUNTS = int32([1, 2]), int32([0, 1]), int32([0, 1])
GROUPS = control.CacheGroups(control.FullCache(100, 512), (control.WindowCache(9, 256, 129),))
GROUP_STATUS = control.GroupStatus((control.PageCounts(100, 60, 30),), 2, 3, 4, 99.5, 1.5)

MESSAGES = [
    control.Hello(VERSION, PROCESS, {"page_size": "16"}),
    control.Welcome(),
    control.Refused("why"),
    control.Ready(control.Capacity(GROUPS, "avx2")),
    control.Arrived("avx2"),
    control.Meet("10.0.0.1", 4000),
    control.Status(1, 7, (PROCESS,), 0.5, (GROUP_STATUS,)),
    experts.CountExperts(1),
    experts.ExpertLoad(1, WIDE, WIDE[:1]),
    experts.Place(2, int32([1, 0, 1])),
    experts.QueryExperts(1),
    experts.ExpertReport(experts.ExpertLoad(1, WIDE, WIDE[:1]), int32([1, 0, 1])),
    SUBMIT,
    requests.Abort(9),
    requests.Stop(9),
    requests.Flush(),
    requests.Query(1),
    PLAN,
    steps.Trim((int32([3, 4]),)),
    steps.Result(
        *(7, 8, 0, 1500, 200, int32([1, 2]), WIDE, int32([3, 30]), *COUNTS, SCORES),
        (steps.PromptScores(1, 2, SCORES),),
        (steps.RowError(3, 1, "why"),),
    ),
    outputs.Tokens(
        (
            outputs.Opened(9, 1, RULES, DELIVERED, TRACE),
            outputs.Admitted(9, 0, 16, 1),
            outputs.PromptScored(9, SCORES),
            outputs.Closed(8, outputs.Aborted()),
        ),
        *(WIDE, *COUNTS, SCORES),
    ),
    outputs.Text(tuple(outputs.Delta(9, "é", (5,), LOGPROBS, (), USAGE, s) for s in STATES)),
]

if __name__ == "__main__":
    with GOLDEN.open("xb") as file:  # A released version's bytes never change.
        file.writelines(map(encode, MESSAGES))
