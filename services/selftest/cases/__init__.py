"""A call of each kernel, with the least work that it must do, and PyTorch's nearest operation."""

from collections.abc import Iterator

from outrider.selftest.cases import attention, dense, drafts, experts, latent, rows
from outrider.selftest.cases.trial import Case
from outrider.selftest.inputs import Scale


def cases(scale: Scale) -> Iterator[Case]:
    for kind in (dense, attention, experts, latent, rows, drafts):
        yield from kind.cases(scale)
