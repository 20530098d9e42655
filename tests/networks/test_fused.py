"""The compiled perceptron, against autograd."""

import copy
import ctypes
import functools
import re

import llvmlite.binding as llvm
import numba
import numpy as np
import pytest
import torch
from llvmlite import ir

from rllib_masked_trading.networks.fused import passes as fused
from rllib_masked_trading.networks.fused import products, tiles, workspace
from rllib_masked_trading.networks.fused.products import Vectors, vectors_of
from rllib_masked_trading.networks.perceptron import Perceptron
from rllib_masked_trading.networks.tower import Inputs

KIND = products.Product._fields.index("kind")


def case(sizes, tanh, rows, seed=0):
    """A tower, what goes into it, and by autograd in float64 its output and gradient."""
    generator = torch.Generator().manual_seed(seed)
    tower = Perceptron(sizes, tanh, 1, generator)
    weights = tower.initial() + 0.1 * torch.randn(tower.count, generator=generator)
    tower.attach(weights, torch.full_like(weights, 9))
    x = torch.randn(rows, sizes[0], generator=generator)
    d_output = torch.randn(sizes[-1], rows, generator=generator)
    return tower, x, d_output, by_autograd(tower, x, d_output)


def by_autograd(tower, x, d_output):
    leaf = tower.initial().double().requires_grad_()
    output = tower.of(leaf, x.double())
    return output.detach(), *torch.autograd.grad(output, leaf, d_output)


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
        assert any(products.SPARSE in t[:, KIND] for t in tables) == (products.VECTORS.lanes == 8)
        assert_close(sparse := passes(tower, x, d_output), expected)
        with monkeypatch.context() as patch:
            patch.setattr(workspace, "skips_zeros", lambda *_: False)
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


# AVX-512's two instructions for bfloat16, as Intel's manual defines them, for any CPU to run.
EMULATED = """
define <32 x i16> @emulated.cvtne2ps2bf16.512(<16 x float> %high, <16 x float> %low) {
  %both = shufflevector <16 x float> %low, <16 x float> %high, <32 x i32> <ORDER>
  %bits = bitcast <32 x float> %both to <32 x i32>
  %kept = lshr <32 x i32> %bits, splat (i32 16)
  %odd = and <32 x i32> %kept, splat (i32 1)
  %half = add <32 x i32> %odd, splat (i32 32767)
  %sum = add <32 x i32> %bits, %half
  %top = lshr <32 x i32> %sum, splat (i32 16)
  %rounded = trunc <32 x i32> %top to <32 x i16>
  ret <32 x i16> %rounded
}
define <16 x float> @emulated.dpbf16ps.512(<16 x float> %sum, <16 x i32> %a, <16 x i32> %b) {
  %a0 = shl <16 x i32> %a, splat (i32 16)
  %b0 = shl <16 x i32> %b, splat (i32 16)
  %a1 = and <16 x i32> %a, splat (i32 -65536)
  %b1 = and <16 x i32> %b, splat (i32 -65536)
  %x0 = bitcast <16 x i32> %a0 to <16 x float>
  %y0 = bitcast <16 x i32> %b0 to <16 x float>
  %x1 = bitcast <16 x i32> %a1 to <16 x float>
  %y1 = bitcast <16 x i32> %b1 to <16 x float>
  %p0 = fmul <16 x float> %x0, %y0
  %p1 = fmul <16 x float> %x1, %y1
  %part = fadd <16 x float> %sum, %p1
  %total = fadd <16 x float> %part, %p0
  ret <16 x float> %total
}
""".replace("ORDER", ", ".join(f"i32 {i}" for i in range(32)))
ZEN = Vectors(16, (4, 2, 1), pairs=True)


@functools.cache
def portable(vectors):
    """`multiply(memory, table, block)` for these vectors, in instructions that any CPU has."""
    module = ir.Module()
    tiles.define(module, vectors).linkage = ""
    text = str(module).replace("llvm.x86.avx512bf16", "emulated")
    text = re.sub(r"(?m)^declare.*emulated.*$", "", text) + EMULATED
    plain = llvm.Target.from_default_triple().create_target_machine(opt=0)  # with no features
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(text), plain)
    kind = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)

    def multiply(memory, table, block=0):
        for product in table:
            function = kind(engine.get_function_address("multiply"))
            function(memory.ctypes.data, product.ctypes.data, block)

    return multiply


def through(space, multiply, tower, x, d_output):
    """The output and the gradient, of one block."""
    (count, width), gradient = x.shape, np.empty(tower.count, np.float32)
    own = fused.Passes(*space.load(tower.initial().numpy(), learning=True))
    own.inputs[:count, 1 : 1 + width] = x
    multiply(own.memory, own.forward, count)
    outputs = own.outputs[:count, : len(d_output)]
    output, outputs[:] = outputs.T.copy(), d_output.T
    multiply(own.memory, own.backward, count)
    space.store(gradient)
    return output, gradient


@pytest.mark.parametrize("tanh", [False, True])
@pytest.mark.parametrize(
    ("triple", "features", "vectors"),
    [
        ("x86_64-unknown-linux-gnu", "+avx512f,+avx512bf16,-sse4a", Vectors(16, (4, 2, 1))),
        ("x86_64-unknown-linux-gnu", "+avx,+avx2,-avx512f", Vectors(8, (2, 1))),
        ("arm64-apple-darwin", "", Vectors(4, (4, 2, 1))),
        ("riscv64-unknown-linux-gnu", "", Vectors(4, (2, 1))),
    ],
)
def test_each_cpus_tiles_are_right_even_on_one_without_its_vectors(
    triple, features, vectors, tanh, monkeypatch
):
    assert vectors_of(triple, features) == vectors
    monkeypatch.setattr(workspace, "VECTORS", vectors)
    sizes = (9, 110, 64, 64, 27, 5)  # which takes tiles of every width, and sparse ones
    tower, x, d_output, expected = case(sizes, tanh, 40)
    space = fused.Workspace(sizes, tanh, bfloat16=True)  # which none of these is faster at
    assert_close(through(space, portable(vectors), tower, x, d_output), expected)


AVX2 = Vectors(8, (2, 1))


@pytest.mark.parametrize("bias", [-3, 0, 3])  # leaves hardly any unit on, half, and nearly all
def test_a_sparse_product_is_right_however_many_terms_are_zero(bias, monkeypatch):
    monkeypatch.setattr(workspace, "VECTORS", AVX2)
    for rows in (1, 31, 33, 48):
        tower, x, d_output, _ = case(sizes := (9, 64, 64, 64, 5), False, rows)
        for _, biases in tower.layers(tower.initial())[:-1]:
            biases.add_(bias)
        space = fused.Workspace(sizes, False, 48)  # a deeper block's gradient is never sparse
        got = through(space, portable(AVX2), tower, x, d_output)
        assert_close(got, by_autograd(tower, x, d_output))


@pytest.mark.parametrize("dropped", [[], [0], [8], [1, 2, 5, 7], range(9)])
def test_an_input_with_no_weight_is_skipped_only_in_training(dropped, monkeypatch):
    monkeypatch.setattr(workspace, "VECTORS", AVX2)
    tower, x, d_output, _ = case(sizes := (9, 24, 5), False, 40)
    space, multiply = fused.Workspace(sizes, False), portable(AVX2)
    through(space, multiply, tower, x, d_output)  # which leaves all nine behind
    first, _ = tower.layers(tower.initial())[0]
    first[3, :-1] = 0  # one weight is enough to keep it
    first[list(dropped)] = 0
    got = through(space, multiply, tower, x, d_output)
    assert_close(got, by_autograd(tower, x, d_output))
    assert products.Product(*space.passes[1][0]).depth == 9 - len(dropped)

    x[7, 8] = torch.nan
    assert np.isnan(through(space, multiply, tower, x, d_output)[1]).any()
    acting = fused.Passes(*space.load(tower.initial().numpy()))
    multiply(acting.memory, acting.forward, 40)
    assert np.isnan(acting.outputs[:40, 0]).nonzero()[0].tolist() == [7]
    assert np.array_equal(acting.outputs[8:40, :5], got[0].T[8:])  # to the bit


def in_bfloat16(tower, x, d_output):
    """A ReLU network's output and gradient, with the products' factors rounded by torch: all but
    those of a short sum over the inputs or the outputs."""

    def product(a, b, at_an_end=False):
        rounds = not at_an_end or len(b) >= workspace.MIN_PAIRED
        return torch.mm(*((m.bfloat16() if rounds else m).double() for m in (a, b))).float()

    layers, values, gradient = tower.layers(tower.initial()), [x], []
    for weight, bias in layers:
        output = product(values[-1], weight, len(values) == 1) + bias
        values.append(output.relu())
    d = d_output.T
    for (weight, _), value in zip(layers[::-1], values[-2::-1], strict=True):
        with_ones = torch.cat([value, torch.ones(len(value), 1)], 1).T
        gradient[:0] = [product(with_ones, d).flatten()]
        d = product(d, weight.T, len(gradient) == 1) * (value > 0)
    return output.T.double(), torch.cat(gradient).double()


def transfer(native, source, target, runs, then, zeroed):
    native(source, target, runs, then[:0], zeroed)
    portable(ZEN)(target, then)


@pytest.mark.parametrize("emulated", [False, True])
def test_bfloat16_rounds_the_factors_and_nothing_else(emulated, monkeypatch):
    assert vectors_of("x86_64", "+avx512f,+avx512bf16,+sse4a") == ZEN
    if emulated:
        monkeypatch.setattr(workspace, "VECTORS", ZEN)
        monkeypatch.setattr(
            workspace, "_transfer", functools.partial(transfer, workspace._transfer)
        )
    elif not products.VECTORS.pairs:
        pytest.skip("this CPU trains in float32")
    multiply = portable(ZEN) if emulated else numba.njit(lambda *given: tiles.multiply(*given))
    random = np.random.default_rng(0)
    for seed, rows in enumerate([1, 2, 7, 13, 47, 48] * 6):
        sizes = random.choice([1, 2, 5, 8, 9, 16, 17, 33, 35, 64, 113], 2 + seed % 3).tolist()
        tower, x, d_output, _ = case(sizes, False, rows, seed)
        # On this grid a sum is exact in any order, so both sides round the same numbers.
        for values in (tower.initial(), x, d_output):
            values.mul_(16).round_().div_(16)
        space = fused.Workspace(sizes, False, bfloat16=True)
        nans = torch.full((48, sizes[0]), torch.nan), torch.full((sizes[-1], 48), torch.nan)
        assert np.isnan(through(space, multiply, tower, *nans)[0]).all()  # and none stays
        assert_close(through(space, multiply, tower, x, d_output), in_bfloat16(tower, x, d_output))
