"""Messages with ordinary values in the fields that a test does not care about."""

import msgspec

from outrider.protocol.base import int32
from outrider.protocol.requests import Delivered, OutputRules, Sampling, Submit
from outrider.protocol.shipments import Local

GREEDY = Sampling(0, 0.0, 2**31 - 1, 1.0, 0.0, 1.0, 0.0, 0.0, 0)
RULES = OutputRules(
    16, (), (), keep_stop=False, skip_special_tokens=True, logprobs=True, draft_marks=False
)
replace = msgspec.structs.replace


def submit(key, prompt, tokens=16, **fields):
    plain = Submit(
        key=key,
        rid=str(key),
        origin=0,
        detokenizer=0,
        prompt=int32(prompt),
        score_from=len(prompt),
        sampling=GREEDY,
        rules=replace(RULES, max_new_tokens=tokens),
        delivered=Delivered.nothing(),
        dp_groups=(0,),
        cache_salt="",
        handover=Local(),
        trace={},
    )
    return replace(plain, **fields)
