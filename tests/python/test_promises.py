"""What users wrote and stored with an earlier release still runs, opens and trains."""

import re
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import stored
import thinly
from thinly import extend, ops

RELEASE = "0.1.0"
read = partial(stored.read, RELEASE)
_, *PARTS = re.split(
    r"^## (.*)\n",
    stored.archive_of(RELEASE).with_name("manual.md").read_text(encoding="utf-8"),
    flags=re.MULTILINE,
)
PAGES = dict(zip(PARTS[::2], PARTS[1::2], strict=True))

pytestmark = pytest.mark.filterwarnings("ignore:thinly. no implementation")


@pytest.fixture(params=stored.MODELS)
def name(request):
    if "conv1d" in request.param:
        pytest.importorskip("transformers")
    return request.param


def assert_computes_as_it_did(model, name):
    x, grad, expected = read(f"{name}/numbers")
    results = stored.results_of(model, x, grad)
    assert list(results) == list(expected)
    for key, exact in expected.items():
        # An operand near the middle of two FP8 values may round to the other.
        allowed = (0.03 if "fp8" in name else 1e-5) * float(exact.abs().max())
        torch.testing.assert_close(results[key], exact, rtol=0, atol=allowed, msg=key)


def assert_trains(model, name):
    x, _, expected = read(f"{name}/numbers")
    target = expected["output"] + 1
    optimizer, losses = torch.optim.Adam(model.parameters(), 3e-3), []
    for _ in range(4):
        losses.append(F.mse_loss(model(x), target))
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    assert losses[-1] < losses[0]


def test_a_pickled_model_computes_the_same_and_trains(name):
    model = read(f"{name}/model", weights_only=False)
    assert_computes_as_it_did(model, name)
    fused = [layer.fused for layer in thinly.report(model).layers]
    assert fused == [name.startswith("fused")] * len(fused)
    assert fused or name.startswith("extend")
    assert_trains(model, name)


def test_a_pickled_model_is_pickled_again(name, tmp_path):
    torch.save(read(f"{name}/model", weights_only=False), tmp_path / "again.pt")
    assert_computes_as_it_did(torch.load(tmp_path / "again.pt", weights_only=False), name)


@pytest.mark.parametrize("name", ["semi-subclass", "fused-gated", "fixed-subclass", "fixed-block"])
def test_a_pickled_model_becomes_dense_again(name):
    model, (x, _, expected) = read(f"{name}/model", weights_only=False), read(f"{name}/numbers")
    thinly.densify(model)
    assert not any(type(module).__module__.startswith("thinly") for module in model.modules())
    assert isinstance(next(model.children()), stored.Subclass) == ("subclass" in name)
    torch.testing.assert_close(model(x), expected["output"])


def test_a_state_dict_computes_the_same_and_trains(name):
    torch.manual_seed(1)
    model = stored.MODELS[name]()
    if name.startswith("activation"):
        # A state_dict holds no recipe, and these were trained on tiles.
        model[0].recipe = read(f"{name}/model", weights_only=False)[0].recipe
    model.load_state_dict(read(f"{name}/state"))
    assert_computes_as_it_did(model, name)
    assert_trains(model, name)


@pytest.mark.parametrize("name", stored.MATRICES)
def test_a_pickled_matrix_multiplies_as_it_did(name):
    matrix = read(f"{name}/matrix", weights_only=name.startswith("wrapper"))
    dense = read(f"{name}/dense")
    assert type(matrix) is type(stored.MATRICES[name](torch.randn(4, 4)))
    if isinstance(matrix, extend.SparseTensorWrapper):
        assert type(matrix.wrapped_tensor) is stored.FORMATS[name.removeprefix("wrapper-")][0]
    assert torch.equal(matrix.to_dense(), dense)
    identity = torch.eye(dense.shape[1], dtype=dense.dtype)
    if isinstance(matrix, ops.Csr):
        assert torch.equal(ops.spmm(matrix, identity), dense)
    else:
        assert torch.equal(F.linear(identity, matrix), dense.t())


def test_pickled_settings_and_reports_equal_new_ones():
    assert read("settings", weights_only=False) == stored.SETTINGS
    report = read("report", weights_only=False)
    assert [(layer.name, layer.fused) for layer in report.layers] == [("0", True), ("2", True)]
    assert "2:4" in str(report)


@pytest.mark.parametrize("page", [page for page in PAGES if "```python" in PAGES[page]])
def test_the_programs_of_the_released_manual_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "example"}
    for program in re.findall(r"^```python\n(.*?)^```", PAGES[page], re.DOTALL | re.MULTILINE):
        exec(compile(program, page, "exec"), names)
    assert "thinly" in names or "ops" in names
