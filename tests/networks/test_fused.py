"""The compiled perceptron, against autograd."""

import copy
import ctypes

import llvmlite.binding as llvm
import numpy as np
import pytest
import torch
from llvmlite import ir

from rllib_masked_trading.networks.fused import passes as fused
from rllib_masked_trading.networks.fused import products
from rllib_masked_trading.networks.fused.products import Vectors, vectors_of
from rllib_masked_trading.networks.perceptron import Perceptron
from rllib_masked_trading.networks.tower import Inputs


def case(sizes, tanh, rows, seed=0):
    """A tower, what goes into it, and by autograd in float64 its output and gradient."""
    generator = torch.Generator().manual_seed(seed)
    tower = Perceptron(sizes, tanh, 1, generator)
    weights = tower.initial() + 0.1 * torch.randn(tower.count, generator=generator)
    tower.attach(weights, torch.full_like(weights, 9))
    x = torch.randn(rows, sizes[0], generator=generator)
    d_output = torch.randn(sizes[-1], rows, generator=generator)
    leaf = weights.double().requires_grad_()
    output = tower.of(leaf, x.double())
    return tower, x, d_output, (output.detach(), *torch.autograd.grad(output, leaf, d_output))


def passes(tower, x, d_output):
    output = tower.record(Inputs(x))
    tower.backward(d_output)
    return output, tower._gradient.clone()


def assert_close(got, expected):
    for mine, theirs in zip(got, expected, strict=True):
        tolerance = 3e-6 * float(theirs.abs().max()) if theirs.numel() else 0
        torch.testing.assert_close(torch.as_tensor(mine).double(), theirs, rtol=0, atol=tolerance)


@pytest.mark.parametrize("tanh", [False, True])
def test_any_widths_and_any_count_of_rows(tanh):
    random = np.random.default_rng(0)
    for seed, rows in enumerate([0, 1, 5, 47, 48, 49, 96, 301] * 5):
        widths = random.choice([1, 2, 5, 6, 8, 15, 16, 17, 35, 64, 65, 130], 2 + seed % 5)
        tower, x, d_output, expected = case(widths.tolist(), tanh, rows, seed)
        assert tower.fused
        assert_close(passes(tower, x, d_output), expected)


@pytest.mark.parametrize("sizes", [(35, 64, 64, 5), (3, 17, 128, 64, 1, 64), (9, 130, 64, 64)])
def test_skipping_zeros_changes_no_bit(sizes, monkeypatch):
    for rows in (1, 47, 150):
        tower, x, d_output, expected = case(sizes, False, rows)
        tables = fused.Workspace(sizes, False).passes[1:3]
        assert any(table[:, -1].any() for table in tables) == (products.VECTORS.lanes == 8)
        assert_close(sparse := passes(tower, x, d_output), expected)
        with monkeypatch.context() as patch:
            patch.setattr(fused, "skips_zeros", lambda *_: False)
            dense = passes(*case(sizes, False, rows)[:3])
        assert all(map(torch.equal, sparse, dense))
    x[3, 0] = torch.nan
    assert tower.forward(Inputs(x)).output.isnan().any(0).nonzero().tolist() == [[3]]


def test_tanh_holds_from_tiny_to_huge_and_nan_is_never_hidden():
    x = torch.cat([torch.logspace(-20, 30, 400), torch.linspace(0, 12, 2000)])
    x = torch.cat([x, -x, torch.tensor([torch.nan])]).unsqueeze(1)
    for tanh, activation in ((True, torch.tanh), (False, torch.relu)):
        tower = Perceptron((1, 1, 1), tanh, 1, torch.Generator())
        tower.attach(torch.tensor([1.0, 0, 1, 0]))
        got = tower.forward(Inputs(x)).output.T
        torch.testing.assert_close(got, activation(x), rtol=1e-6, atol=0, equal_nan=True)


def test_a_nan_leaves_nothing_behind_for_the_next_call():
    tower, x, d_output, expected = case((7, 20, 3), False, 50)
    passes(tower, torch.full((48, 7), torch.nan), torch.full((3, 48), torch.nan))
    assert_close(passes(tower, x, d_output), expected)


def test_a_wrong_width_is_refused_and_a_copy_has_its_own_weights():
    tower, x, _, (expected, _) = case((7, 20, 3), False, 5)
    with pytest.raises(ValueError, match="reads 7 values"):
        tower.forward(Inputs(x[:, :6]))
    tower.forward(Inputs(x))
    twin = copy.deepcopy(tower)
    twin.initial().zero_()
    assert not twin.forward(Inputs(x)).output.any()
    assert_close(tower.forward(Inputs(x))[:1], [expected])


def test_threads_split_the_rows_and_repeat_to_the_bit(monkeypatch):
    tower, x, d_output, expected = case((35, 64, 64, 5), False, 1000)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    assert tower.fused.split(np.arange(1000), lambda _, rows: len(rows)) == [334, 333, 333]
    first, *others = (passes(tower, x, d_output) for _ in range(5))
    assert_close(first, expected)
    assert all(torch.equal(gradient, first[1]) for _, gradient in others)


@pytest.mark.parametrize("tanh", [False, True])
@pytest.mark.parametrize(
    ("triple", "features", "vectors"),
    [
        ("x86_64-unknown-linux-gnu", "+avx,+avx2,+avx512f", Vectors(16, (4, 2, 1))),
        ("x86_64-unknown-linux-gnu", "+avx,+avx2,-avx512f", Vectors(8, (2, 1))),
        ("arm64-apple-darwin", "", Vectors(4, (4, 2, 1))),
        ("riscv64-unknown-linux-gnu", "", Vectors(4, (2, 1))),
    ],
)
def test_each_cpus_tiles_are_right_even_on_one_without_its_vectors(
    triple, features, vectors, tanh, monkeypatch
):
    assert vectors_of(triple, features) == vectors
    module = ir.Module()
    products.define(module, vectors).linkage = ""
    plain = llvm.Target.from_default_triple().create_target_machine(opt=0)  # with no features
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(str(module)), plain)
    kind = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)
    multiply = kind(engine.get_function_address("multiply"))

    monkeypatch.setattr(fused, "VECTORS", vectors)
    sizes = (9, 110, 64, 64, 27, 5)  # which takes tiles of every width, and sparse ones
    tower, x, d_output, expected = case(sizes, tanh, 40)
    workspace, gradient = fused.Workspace(sizes, tanh), np.empty(tower.count, np.float32)
    own = fused.Passes(*workspace.load(tower.initial().numpy(), learning=True))
    own.inputs[:40, 1:10] = x
    for product in own.forward:
        multiply(own.memory.ctypes.data, product.ctypes.data, 40)
    output, own.outputs[:40, :5] = own.outputs[:40, :5].T.copy(), d_output.T
    for product in own.backward:
        multiply(own.memory.ctypes.data, product.ctypes.data, 40)
    workspace.store(gradient)
    assert_close((output, gradient), expected)
