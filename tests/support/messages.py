"""Messages with ordinary values in the fields that a test does not care about."""

import msgspec

from outrider.protocol.base import int32
from outrider.protocol.requests import OutputRules, Sampling, Submit

GREEDY = Sampling(0, 0.0, 2**31 - 1, 1.0, 0.0, 1.0, 0.0, 0.0, 0)
RULES = OutputRules.plain(16, ())
replace = msgspec.structs.replace


def submit(key, prompt, tokens=16, **fields):
    plain = Submit.plain(key, int32(prompt), GREEDY, replace(RULES, max_new_tokens=tokens))
    return replace(plain, **fields)
