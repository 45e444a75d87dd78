"""Matmuls, norms and activations of each back end and instruction set, against the reference."""

import pytest
import torch
from torch.testing import assert_close

from tests.worker.cases import DTYPES, REFERENCE, ints, noise


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (64, 32), (301, 77)])
def test_linear_matches_at_every_tile_height(kernels, dtype, outputs, inputs):
    weight, bias = noise(outputs, inputs).to(dtype), noise(outputs, seed=1)
    matrix = kernels.pack(weight, bias)
    for rows in [*range(14), 40]:
        x = noise(rows, inputs + 3, seed=rows)[:, 3:]
        rounds = kernels.variant == "avx512bf16" and dtype == torch.bfloat16
        seen = x.to(dtype) if rounds else x
        expected = seen.double() @ weight.double().T + bias
        assert_close(kernels.linear(x, matrix), expected.float(), atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_row_of_a_matmul_does_not_depend_on_the_others(native, dtype):
    # So deep that the rows are cut into several blocks.
    matrix, x = native.pack(noise(70, 3001).to(dtype), None), noise(67, 3001, seed=1)
    whole = native.linear(x, matrix)
    for start, rows in [(66, 1), (5, 2), (9, 3), (0, 4), (1, 5), (2, 6), (3, 7), (20, 16), (4, 29)]:
        span = slice(start, start + rows)
        assert torch.equal(native.linear(x[span], matrix), whole[span])


@pytest.mark.parametrize("dtype", DTYPES)
def test_embedding_reads_a_packed_matrix_back(kernels, dtype):
    weight, ids = noise(301, 77).to(dtype), ints([0, 300, 15, 16, 16, 64])
    weight[0, :4] = torch.tensor([6e-8, -3e-5, 65504, float("inf")])  # float16's extremes
    assert torch.equal(kernels.embed(kernels.pack(weight, None), ids), weight[ids].float())


@pytest.mark.parametrize("rows", [0, 1, 150])
@pytest.mark.parametrize("width", [2, 64, 77])
def test_norms(kernels, rows, width):
    weight, x = noise(width, seed=1), noise(rows, 5, width) * 30
    assert_close(kernels.rms_norm(x[:, 1], weight, 1e-5), REFERENCE.rms_norm(x[:, 1], weight, 1e-5))
    ours, theirs = x[:, 4].clone(), x[:, 4].clone()
    assert_close(
        kernels.add_rms_norm(x[:, 0], ours, weight, 0.5),
        REFERENCE.add_rms_norm(x[:, 0], theirs, weight, 0.5),
    )
    assert torch.equal(ours, theirs)


@pytest.mark.parametrize("scale", [1, 300])
@pytest.mark.parametrize(("rows", "width"), [(0, 8), (1, 1), (150, 77), (3, 2100)])
def test_silu_mul(kernels, rows, width, scale):
    x = noise(rows, 2 * width + 5)[:, 5:] * scale
    assert_close(kernels.silu_mul(x), REFERENCE.silu_mul(x))


def test_gather(kernels):
    x, indices = noise(9, 40)[:, :33], ints([8, 0, 0, 3])
    assert torch.equal(kernels.gather(x, indices), x[indices])
