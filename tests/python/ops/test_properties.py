"""Every kernel against fp64, on seeded random cases and on fixed ragged ones.

`--cases=N` draws at least N cases for each device, and counts how many reach each kernel. A failure
prints the `--replay` option that runs its case alone.
"""

import dataclasses
import json
import math
from collections import Counter

import pytest
import torch
from hypothesis import Phase, assume, given, note, seed, settings

import grouped_kernels
import pattern_kernels
import quantized_kernels
import two_four_kernels
from backends import CPUS, GPUS, forced, marks_of
from cases import Case, cases
from thinly._library import BACKENDS

CHECKS = {
    "tile": two_four_kernels.check_tile,
    "product": two_four_kernels.check_product,
    "fp8_product": two_four_kernels.check_fp8_product,
    "column_sums": two_four_kernels.check_column_sums,
    "sample": two_four_kernels.check_sample,
    "epilogue": two_four_kernels.check_epilogue,
    "default_recipe": two_four_kernels.check_default_recipe,
    "other_recipes": two_four_kernels.check_other_recipes,
    "pruned_input": two_four_kernels.check_two_four_input,
    "unstructured": pattern_kernels.check_unstructured,
    "two_four": pattern_kernels.check_two_four,
    "blocks": pattern_kernels.check_blocks,
    "masked_tokens": pattern_kernels.check_masked_tokens,
    "csr": pattern_kernels.check_csr,
    "grouped": grouped_kernels.check_grouped,
    "stack_tile": grouped_kernels.check_stack_tile,
    "routing": grouped_kernels.check_routing,
    "quantized": quantized_kernels.check_quantized,
    "small_gradients": two_four_kernels.check_small_gradients,
    "hidden": two_four_kernels.check_hidden,
}
SHARD = 100
NARROW = ["bfloat16", "float16"]

# Deterministic mode warns of torch's own operations.
pytestmark = pytest.mark.filterwarnings("ignore:.*([Dd]eterministic|zero-element)")


def backends_of(family):
    only = {
        "fp8_product": ("hopper",),
        "epilogue": (*CPUS, "hopper"),
        "small_gradients": GPUS,
        "quantized": ("avx2", *GPUS),
        "hidden": ("avx2", *GPUS),
    }
    return only.get(family, BACKENDS)


def dtypes_of(family, device):
    if device.type == "cpu":
        return ["float32", *NARROW, "float64"]
    only_narrow = family == "small_gradients" or "portable" not in backends_of(family)
    return NARROW if only_narrow else [*NARROW, *NARROW, "float32"]


def pairs(backends):
    return [(family, name) for family in CHECKS for name in backends if name in backends_of(family)]


def marked(family, backend, *rest, label=""):
    return pytest.param(
        family, backend, *rest, marks=marks_of(backend), id=f"{family}-{backend}{label}"
    )


def pytest_generate_tests(metafunc):
    if "shard" not in metafunc.fixturenames:
        return
    total, shards = metafunc.config.getoption("cases"), []
    for backends in CPUS, GPUS:
        each = math.ceil(total / len(pairs(backends))) if total else 30
        count = 1 if metafunc.config.getoption("replay") else math.ceil(each / SHARD)
        shards += [
            marked(*pair, shard, math.ceil(each / count), label=f"-{shard}")
            for shard in range(count)
            for pair in pairs(backends)
        ]
    metafunc.parametrize(("family", "name", "shard", "count"), shards)


@pytest.fixture
def backend(name):
    with forced(name) as device:
        yield device


@pytest.fixture
def run(backend, name, family, record_property):
    """Checks a case, in which all new memory starts as NaN, and counts it for the summary."""
    done, hits = [], Counter()

    def run_case(case):
        torch.manual_seed(case.seed)
        names = set(CHECKS[family](case, backend))
        done.append(case)
        hits.update(names if all(case.shape) else ["empty"])

    # The public switch would import the compiler, which takes seconds.
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    yield run_case
    torch._C._set_deterministic_algorithms(False, warn_only=False)
    record_property("cases", [f"{family} on {name}", len(done), dict(hits)])


def test_random_cases(request, backend, name, family, shard, count, run):
    if replay := request.config.getoption("replay"):
        run(Case(**json.loads(replay)))
        return
    many = request.config.getoption("cases")
    area = 2**20 if backend.type == "cuda" else 2**17 if many else 2**15
    # No two shards share a seed, for their shapes or for their numbers.
    offset = (
        (shard * len(BACKENDS) + BACKENDS.index(name)) * 32 + list(CHECKS).index(family)
    ) << 17

    passed = set()

    @seed(offset)
    @settings(max_examples=count, phases=[Phase.generate], report_multiple_bugs=False)
    @given(cases(dtypes_of(family, backend), area))
    def check(case):
        case = dataclasses.replace(case, seed=offset + case.seed)
        assume(case not in passed)
        note(f"pytest {__file__} -k 'random and {family}-{name}' --replay='{case}'")
        run(case)
        passed.add(case)

    check()


# With whole words and few tokens, ragged but aligned, and ragged and unaligned.
RAGGED = [(3, 150, 192), (13, 70, 320), (29, 41, 64), (264, 328, 200), (131, 267, 77)]


def ragged_cases(family, device):
    """Operands end where their memory does. Together the cases take each of a family's variants."""
    dtypes = list(dict.fromkeys(dtypes_of(family, device)))
    for variant in range(30 if family == "blocks" else 16):
        turn, place = divmod(variant, len(RAGGED))
        shape = RAGGED[place]
        if family == "blocks" and variant < 16:
            shape = (shape[0], 376, 504)  # Room for the largest.
        if family in ("column_sums", "sample") and place < 2:
            shape = (1100, (77, 520)[place], 1)  # Sums in several parts.
        yield Case(
            *shape,
            dtypes[turn % (2 if family == "blocks" and variant < 16 else len(dtypes))],
            ("bare transposed" if turn % 2 else "bare", "bare", "bare"),
            "float32" if variant % 4 == 3 else "same dtype",
            "thin" if family == "unstructured" and variant in (4, 5, 13) else "half",
            variant,
            variant,
        )


@pytest.mark.parametrize(("family", "name"), [marked(*pair) for pair in pairs(("avx2", *GPUS))])
def test_ragged_cases(backend, family, run):
    """Few and small, so that a memory checker can run them."""
    for case in list(ragged_cases(family, backend))[:: 1 if backend.type == "cuda" else 4]:
        try:
            run(case)
        except Exception as error:
            raise AssertionError(f"--replay='{case}'") from error
