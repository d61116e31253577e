"""Damaged patterns through Python's entries. Each is accepted exactly when it is well formed."""

import copy
import itertools
import re

import torch
from torch import nn
from torch.testing import assert_close

from fuzzing import INTEGERS, damaged, dense_of, fuzz, slots_of
from thinly import NM, Blocks, Magnitude, SparseInputLinear, SparseLinear, SparseOutputLinear
from thinly.ops import Csr, spmm


def integers(*shape):
    """Their sums are exact."""
    return torch.randint(-8, 9, shape).float()


def faulty_rows(shape, offsets, columns):
    """Columns may come in any order here. The last row answers for the count."""
    rows = {0} if offsets[0] != 0 else set()
    for row, (begin, end) in enumerate(itertools.pairwise(offsets)):
        own = columns[begin:end]
        inside = 0 <= begin <= end <= len(columns) and all(0 <= col < shape[1] for col in own)
        if not inside or len(set(own)) < len(own):
            rows.add(row)
    return rows | ({None} if offsets[-1] != len(columns) else set())


def from_indices(rng):
    shape = [rng.randrange(9), rng.choice([rng.randrange(12), rng.randrange(400)])]
    order = rng.choice([sorted, list])
    counts = [rng.randrange(min(shape[1], 6) + 1) for _ in range(shape[0])]
    picked = [col for count in counts for col in order(rng.sample(range(shape[1]), count))]
    arrays = [
        torch.tensor(numbers, dtype=rng.choice([torch.int32, torch.int64]))
        for numbers in ([0, *itertools.accumulate(counts)], picked)
    ]
    arrays.append(integers(len(picked)))
    for _ in range(rng.randrange(3)):
        if (part := rng.choice([0, 0, 1, 1, 1, 2, 3])) < 3:
            arrays[part] = damaged(rng, arrays[part])
        else:
            shape[rng.randrange(2)] = rng.choice([rng.randrange(12), *INTEGERS, 2**70])
    # A view with gaps must be read by its strides.
    arrays = [rng.choice([x, torch.stack([x, x], -1)[..., 0]]) for x in arrays]
    offsets, columns, values = arrays
    shaped = (
        all(0 <= side <= 2**31 - 1024 for side in shape)
        and {offsets.dtype, columns.dtype} <= {torch.int32, torch.int64}
        and (offsets.shape, columns.dim()) == ((shape[0] + 1,), 1)
    )
    faults = faulty_rows(shape, offsets.tolist(), columns.tolist()) if shaped else {None}
    floats = (torch.half, torch.bfloat16, torch.float, torch.double)
    if values.shape != columns.shape or values.dtype not in floats:
        faults.add(None)

    build = rng.choice([Csr, SparseLinear.from_csr])
    try:
        built = build(shape, *arrays)
    except (TypeError, ValueError) as error:
        message = str(error)
    else:
        assert not faults, "a malformed matrix passes"
        if shape[1] <= 2**16:
            dense = torch.zeros(shape, dtype=torch.float64)
            dense[torch.repeat_interleave(offsets.diff()), columns] = values.double()
            x = integers(rng.randrange(12), shape[1]).clamp(-2, 2).to(values.dtype)
            y = spmm(built, x.t()).t() if build is Csr else built(x)
            assert torch.equal(y, (x.double() @ dense.t()).to(y.dtype))
        return "accepted"
    row = re.search(r"\brow (\d+)", message)
    assert message.startswith(("Csr: ", "SparseLinear.from_csr: ")), message
    assert (row and int(row[1])) in faults, message
    return "refused"


def random_layer(rng, cls, shape):
    sparsifier = rng.choice([Magnitude(0.5), Magnitude(0.99), NM(2, 4), Blocks(0.5, 16)])
    sides = {SparseLinear: shape[::-1], SparseInputLinear: (shape[1], 3)}.get(cls, (3, shape[1]))
    linear = nn.Linear(*sides, bias=False)
    linear.weight.data = integers(*linear.weight.shape)
    return cls.from_dense(linear, sparsifier(torch.randn(shape)))


def from_state_dict(rng):
    cls = rng.choice([SparseLinear, SparseLinear, SparseInputLinear, SparseOutputLinear])
    shape = (rng.randrange(1, 36), rng.randrange(1, 110))
    layer, state = random_layer(rng, cls, shape), random_layer(rng, cls, shape).state_dict()
    main = "values" if cls is SparseLinear else "weight"
    for _ in range(rng.randrange(3)):
        name = rng.choice([name for name in state if name != "weight"])
        state[name] = damaged(rng, state[name])
    if rng.random() < 0.05:
        del state[rng.choice([name for name in state if name != "weight"])]
    slots = None
    if main in state and (cls is not SparseLinear or state[main].is_floating_point()):
        slots = slots_of(state, state[main].shape if cls is SparseLinear else None)
    if slots is not None:
        stored = state["pattern_shape"].tolist()
        # A mask may have any number of tokens.
        shape = shape if cls is SparseLinear else (stored[0], shape[1])
        slots = slots if tuple(stored[:2]) == shape else None

    before = copy.deepcopy(layer.state_dict())
    try:
        layer.load_state_dict(state, assign=rng.random() < 0.3)
    except RuntimeError as error:
        message = str(error)
    else:
        assert slots is not None, "a malformed pattern passes"
        x = integers(shape[0], layer.in_features).double()
        if cls is SparseLinear:
            expected = x @ dense_of(slots, state[main], shape).t()
        else:
            mask = dense_of(dict.fromkeys(slots, 0), torch.ones(1), shape)
            weight = state[main].double().t()
            expected = (x * mask) @ weight if cls is SparseInputLinear else (x @ weight) * mask
        # Damage may overflow a value, and Inf may or may not spread past a pruned weight.
        assert torch.equal(layer.double()(x), expected) or not expected.isfinite().all()
        return "accepted"
    assert slots is None, message
    assert message.startswith("Error(s) in loading state_dict"), message
    assert_close(layer.state_dict(), before, rtol=0, atol=0, msg=f"changed by: {message}")
    return "refused"


def test_indices_from_a_user():
    assert fuzz(from_indices, seeds=1000).keys() == {"accepted", "refused"}


def test_patterns_in_a_state_dict():
    assert fuzz(from_state_dict, seeds=400).keys() == {"accepted", "refused"}
