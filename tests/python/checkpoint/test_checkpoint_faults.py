"""Damaged checkpoints, the wrong model, and saves that are cut short."""

import contextlib
import copy
import errno
import itertools
import json
import os
import resource
import shutil
import threading
import time

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn
from torch.testing import assert_close

import thinly
from fuzzing import signed
from reference import mlp
from thinly.checkpoint import describe, is_checkpoint
from zoo import WIDTH, Zoo, blank_zoo, quantized_zoo, sparse_zoo


@pytest.fixture
def file(tmp_path):
    thinly.save(sparse_zoo(), path := tmp_path / "model.safetensors")
    return path


@pytest.fixture
def folder(tmp_path):
    thinly.save(sparse_zoo(), path := tmp_path / "folder", shard_bytes=20_000)
    return path


def assert_refused(path, message, model=None, kind=ValueError, **keywords):
    model = Zoo() if model is None else model

    def structure():
        tensors = [*model.named_parameters(), *model.named_buffers()]
        return [(type(m), list(vars(m))) for m in model.modules()], [(n, id(t)) for n, t in tensors]

    before, values = structure(), copy.deepcopy(model.state_dict())
    with pytest.raises(kind, match=message) as caught:
        thinly.load(model, path, **keywords)
    assert str(path) in str(caught.value)
    assert structure() == before
    assert_close(model.state_dict(), values, rtol=0, atol=0)


@contextlib.contextmanager
def edited(path):
    with safe_open(path, "pt") as opened:
        manifest = json.loads(opened.metadata()["thinly"])
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    yield manifest, tensors
    save_file(tensors, path, {"thinly": json.dumps(manifest), **signed(tensors)})


def test_truncated_files(file, folder):
    for path, part in ((file, file), (folder, max(folder.glob("*.safetensors")))):
        data = part.read_bytes()
        for size in (0, 5, 100, len(data) // 2, len(data) - 1):
            part.write_bytes(data[:size])
            assert_refused(path, f"{part.name}: it is truncated")
    part.unlink()
    assert_refused(folder, f"the shard {part.name} is missing", kind=FileNotFoundError)
    (folder / "thinly.json").write_text('{"version": 1, "lay')
    assert_refused(folder, "the manifest is truncated")


def test_a_flipped_bit_in_any_tensor_is_named(file):
    data = file.read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    header, model = json.loads(data[8:start]), sparse_zoo(salt=1, shift=1)
    del header["__metadata__"]
    for name, entry in header.items():
        flipped = bytearray(data)
        flipped[start + entry["data_offsets"][1] - 1] ^= 1
        file.write_bytes(flipped)
        assert_refused(file, f"{name!r} does not match its checksum", model)
    file.write_bytes(data.replace(b"thinly.checksums", b"thinly.checksumr"))
    assert_refused(file, "has no checksum")


def test_a_half_zeroed_shard(folder, monkeypatch):
    monkeypatch.setattr("thinly.checkpoint._checksums._BYTES_FOR_A_THREAD", 100)
    monkeypatch.setattr("thinly.checkpoint._checksums._LARGE_BYTES", 50)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    thinly.load(Zoo(), folder)
    shard = min(folder.glob("*.safetensors"))
    data = shard.read_bytes()
    shard.write_bytes(data[: len(data) // 2].ljust(len(data), b"\0"))
    assert_refused(folder, f"{shard.name}: .* does not match its checksum")


def test_sizes_in_a_header_are_checked_against_the_file(file):
    data = file.read_bytes()
    length = int.from_bytes(data[:8], "little")
    for claim in ({"shape": [2**40]}, {"shape": [2**40], "data_offsets": [0, 2**42]}):
        header = json.loads(data[8 : 8 + length])
        header["csr.values"].update(claim)
        text = json.dumps(header).encode()
        file.write_bytes(len(text).to_bytes(8, "little") + text + data[8 + length :])
        assert_refused(file, "truncated, damaged")
    file.write_bytes((2**60).to_bytes(8, "little") + data[8:])
    assert_refused(file, "truncated, damaged")


def put(name, index, value):
    return lambda _, tensors: tensors[name].view(-1).__setitem__(index, value)


def swap(name, function):
    return lambda _, tensors: tensors.update({name: function(tensors[name]).contiguous()})


def record(name, **members):
    return lambda manifest, _: manifest["layers"][name].update(members)


FOUR_BITS = torch.zeros(10, WIDTH, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
DAMAGE = [
    (lambda m, _: (m.clear(), m.update(version=3)), "version 3.*upgrade thinly"),
    (lambda m, _: m.update(version="1"), "Expected `int`.*version"),
    (lambda m, _: m.pop("tied"), "lacks 'head.weight'"),
    (lambda m, _: m["tied"].update(a="b"), "'a' is tied to 'b', but that tensor is missing"),
    (record("csr", type="Other"), "layer 'csr': .*'Other'.*type"),
    (record("csr", format="2:4"), "pattern is unstructured, but the manifest says 2:4"),
    (record("csr", in_features=2**70), "each side must be"),
    (record("mlp.0", recipe={"algorithm": "x", "weight_grad": "dense", "fp8": False}), "'x'"),
    (record("mlp.0", recipe={"algorithm": "signed"}), "its recipe lacks 'weight_grad'"),
    (
        record("two_four", type="QuantizedSparseLinear", dtype="float32"),
        "'values' is torch.float32",
    ),
    (record("mlp.0", transposed=True), "it came from a Conv1D"),
    (put("csr.column_indices", 0, 300), "'csr'.*row 0 has the column index 300"),
    (put("csr.column_indices", 1, 0), "row 0 repeats column 0"),
    (put("csr.row_offsets", 2, 1), "offsets go down at row 1"),
    (put("block.column_indices", 0, -1), "block row 0 has the column index -1"),
    (put("outputs.column_indices", -1, WIDTH), "'outputs'.*row 5 has the column index"),
    (put("two_four.bitmask", 0, 7), "row 0 keeps more than two"),
    (put("bitmask.bitmask", 0, 255), "the bitmask keeps"),
    (put("csr.pattern_shape", 1, 2**31 - 1024), "holds a weight of shape"),
    (put("inputs.pattern_shape", 0, 2**31 - 1024), "'inputs'"),
    (put("bitmask.pattern_shape", 0, 2**62), "'bitmask'"),
    (put("bitmask.pattern_shape", 3, 19), "'bitmask'.*blocks"),
    (put("block.pattern_shape", 2, 0), "'block'"),
    (put("block.pattern_shape", 2, 2**62), "'block'"),
    (swap("csr.row_offsets", lambda t: t[:-1]), "'csr'"),
    (swap("csr.row_offsets", lambda t: t[None]), "'csr'"),
    (swap("csr.column_indices", lambda t: t.float()), "column_indices must be"),
    (swap("csr.values", lambda t: t[:-1]), "its pattern needs"),
    (swap("csr.values", lambda t: t.int()), "'values' is torch.int32"),
    (swap("two_four.bitmask", lambda t: t[:-1]), "'two_four'"),
    (swap("two_four.bitmask", lambda t: t.t()), "two_four"),
    (swap("steps", lambda t: t.float()), "'steps' is torch.float32"),
    (lambda _, t: t.update({"embedding.weight": FOUR_BITS}), "is torch.float4_e2m1fn_x2"),
    (lambda _, t: t.pop("csr.row_offsets"), "lacks 'csr.row_offsets'"),
    (lambda _, t: t.pop("csr.values"), "lacks 'csr.values'"),
    (lambda _, t: t.pop("mlp.2.bias"), "the checkpoint lacks 'mlp.2.bias'"),
    (lambda _, t: t.update(other=torch.ones(1)), "the model lacks 'other'"),
]


@pytest.mark.parametrize(("damage", "message"), DAMAGE, ids=range(len(DAMAGE)))
def test_damage_is_named_and_the_model_is_untouched(file, damage, message):
    with edited(file) as (manifest, tensors):
        damage(manifest, tensors)
    assert_refused(file, message)
    assert_refused(file, message, sparse_zoo(salt=1, shift=1))


def test_a_meta_model_takes_no_dtype_that_its_layers_cannot_run(file):
    with edited(file) as (_, tensors):
        tensors["csr.bias"] = tensors["csr.bias"].to(torch.float8_e5m2)
    with pytest.raises(TypeError, match=r"layer 'csr': its 'bias' is torch\.float8_e5m2"):
        thinly.load(blank_zoo(), file)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (swap("two_four.scales", lambda t: t[:-1]), "its scales has shape"),
        (swap("two_four.scales", lambda t: t.half()), "'scales' is torch.float16"),
        (lambda _, t: t.pop("two_four.scales"), "lacks 'two_four.scales'"),
        (record("two_four", type="SparseLinear", dtype=None), "the layer is not quantised"),
    ],
)
def test_a_damaged_quantised_layer(file, damage, message):
    thinly.save(quantized_zoo(), file)
    with edited(file) as (manifest, tensors):
        damage(manifest, tensors)
    assert_refused(file, message)


def test_describe_validates_patterns_and_unknown_members_are_ignored(file):
    with edited(file) as (manifest, _):
        manifest["note"] = manifest["layers"]["csr"]["note"] = "from a later thinly"
    assert len(describe(file).layers) == 9
    with edited(file) as (_, tensors):
        tensors["csr.column_indices"][0] = 300
    with pytest.raises(ValueError, match="row 0 has the column index 300"):
        describe(file)


def test_an_index_cannot_lead_out_of_its_folder(file, folder):
    index = json.loads((folder / "thinly.json").read_text())
    for change, message in [
        ({"shards": [f"../{file.name}"]}, "not a name that thinly gives"),
        ({"staging": ".."}, "not a name that thinly gives"),
        ({"shards": index["shards"] * 2}, "another shard holds"),
    ]:
        (folder / "thinly.json").write_text(json.dumps(index | change))
        assert_refused(folder, message)


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.mark.parametrize(
    ("name", "module", "message"),
    [
        ("csr", None, "the model has no layer 'csr'"),
        ("csr", nn.Linear(300, 11), "it is 10 x 300, but the model's is 11 x 300"),
        ("csr", nn.Linear(300, 10, bias=False), "the model lacks 'csr.bias'"),
        ("csr", nn.ReLU(), "has a ReLU there"),
        ("csr", Doubled(300, 10), "Doubled has its own forward"),
        ("head", nn.Linear(WIDTH, 9, bias=False), r"'head.weight' is .* \(10, 40\)"),
        ("more", nn.LayerNorm(3), "the checkpoint lacks 'more.weight', 'more.bias'"),
    ],
)
def test_the_wrong_model(file, name, module, message):
    model = Zoo()
    setattr(model, name, module)
    assert_refused(file, message, model)


def test_the_wrong_path_or_device(tmp_path, file, folder):
    assert_refused(tmp_path / "none", "no such file", kind=FileNotFoundError)
    assert_refused(tmp_path, "has no thinly.json", kind=FileNotFoundError)
    assert_refused(min(folder.glob("*.safetensors")), "pass its folder")
    os.mkfifo(pipe := tmp_path / "pipe")
    assert_refused(pipe, "a pipe or a device")
    assert_refused(file, "cannot be used", device="gpu")
    torch.save(Zoo().state_dict(), pickled := tmp_path / "model.pt")
    assert_refused(pickled, "not a safetensors file")
    save_file({"a": torch.ones(1)}, file)
    assert_refused(file, "thinly.save did not write it")
    assert not any(map(is_checkpoint, (tmp_path, file, pickled, tmp_path / "none")))
    with pytest.raises(NotADirectoryError, match=r"end the path in \.safetensors"):
        thinly.save(Zoo(), pickled)
    with pytest.raises(TypeError, match=r"expected an nn\.Module"):
        thinly.save(file, Zoo())


def test_what_cannot_be_loaded_is_not_saved(file):
    broken, sparse, data = sparse_zoo(), Zoo(), file.read_bytes()
    broken.csr.column_indices[0] = -1
    sparse.steps = torch.ones(2).to_sparse()
    for model, message in [
        (broken, "layer 'csr': row 0"),
        (sparse, "'steps' is sparse"),
        (Zoo().to("meta"), "is on the meta device"),
        (nn.Sequential(nn.LazyLinear(3)), "is lazy"),
    ]:
        with pytest.raises(ValueError, match=message):
            thinly.save(model, file)
    assert file.read_bytes() == data


def versions():
    models = [mlp(), mlp()]
    for model, sparsity in zip(models, (0.5, 0.8), strict=True):
        thinly.prune(model, thinly.Magnitude(sparsity))
    return models


def which(path, models):
    thinly.load(loaded := mlp(), path)
    index = [len(model[0].values) for model in models].index(len(loaded[0].values))
    assert_close(loaded.state_dict(), models[index].state_dict(), rtol=0, atol=0)
    return index


def files_in(folder):
    return sorted(path.relative_to(folder) for path in folder.rglob("*"))


@pytest.mark.parametrize("name", ["model.safetensors", "folder"])
def test_a_save_that_is_killed_at_any_step_leaves_a_whole_checkpoint(tmp_path, monkeypatch, name):
    models, live, copies = versions(), tmp_path / "live", []
    thinly.save(models[0], live / name, shard_bytes=700)
    (live / "notes.txt").write_text("mine")

    def copying_first(function):
        def call(*arguments, **keywords):
            copies.append(shutil.copytree(live, tmp_path / str(len(copies))))
            return function(*arguments, **keywords)

        return call

    with monkeypatch.context() as patch:
        for step in ("fsync", "replace", "unlink", "rmdir"):
            patch.setattr(os, step, copying_first(getattr(os, step)))
        thinly.save(models[1], live / name, shard_bytes=700)
    found = [which(each / name, models) for each in copies]
    assert (found, set(found)) == (sorted(found), {0, 1})
    for each in copies:
        thinly.save(models[1], each / name, shard_bytes=700)
        assert len(files_in(each)) == len(files_in(live)), "the next save clears what was left"
        assert (each / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("name", ["model.safetensors", "folder"])
def test_a_write_that_fails_leaves_nothing(tmp_path, name):
    models, limits = versions(), resource.getrlimit(resource.RLIMIT_FSIZE)
    thinly.save(models[0], tmp_path / name)
    before = files_in(tmp_path)
    for path in (tmp_path / name, tmp_path / f"new-{name}"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (5000, limits[1]))
        try:
            with pytest.raises(OSError, match=f"cannot write {path}.*too large"):
                thinly.save(sparse_zoo(), path, shard_bytes=2000)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert files_in(tmp_path) == before
    assert which(tmp_path / name, models) == 0


def test_saves_to_one_folder_take_turns(tmp_path):
    models = versions()
    threads = [threading.Thread(target=thinly.save, args=(m, tmp_path)) for m in models * 3]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    which(tmp_path, models)
    assert len(files_in(tmp_path)) == 2


def test_a_killed_save_is_cleared_before_the_next_one_writes(tmp_path, monkeypatch):
    model, live, fsync, sizes = versions()[0], tmp_path / "live", os.fsync, []
    thinly.save(model, live)
    shutil.copytree(live, tmp_path / "left")
    (tmp_path / "left").rename(live / f".thinly-{'0' * 16}")

    def counting(descriptor):
        sizes.append(len(list(live.rglob("*.safetensors"))))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", counting)
    thinly.save(model, live)
    assert max(sizes) == 2


def test_a_save_waits_for_a_load_that_is_opening_the_shards(tmp_path, monkeypatch):
    models = versions()
    thinly.save(models[0], tmp_path, shard_bytes=700)
    saver = threading.Thread(target=thinly.save, args=(models[1], tmp_path))

    def saving_meanwhile(*arguments):
        if saver.ident is None:
            saver.start()
            time.sleep(0.1)
        return safe_open(*arguments)

    monkeypatch.setattr("thinly.checkpoint._mapping.safe_open", saving_meanwhile)
    assert which(tmp_path, models) == 0
    saver.join()
    assert which(tmp_path, models) == 1


def test_permissions_follow_the_umask_and_then_the_old_file(tmp_path, file, folder):
    (usual := tmp_path / "usual").touch()
    assert {path.stat().st_mode for path in (file, *folder.iterdir())} == {usual.stat().st_mode}
    file.chmod(0o600)
    thinly.save(Zoo(), file)
    assert file.stat().st_mode & 0o777 == 0o600
    for path in folder.iterdir():
        path.chmod(0o640)
    thinly.save(Zoo(), folder)
    assert {path.stat().st_mode & 0o777 for path in folder.iterdir()} == {0o640}


@pytest.mark.parametrize("has_locks", [True, False])
def test_a_save_that_another_overtakes_is_whole_or_fails(tmp_path, monkeypatch, has_locks):
    models, calls = versions(), itertools.count()

    def overtaken(*arguments):
        if next(calls) == 1:
            thinly.save(models[0], tmp_path)
        save_file(*arguments)

    def no_lock(*_):
        raise OSError(errno.ENOLCK, "no locks")

    monkeypatch.setattr("thinly.checkpoint._writing.save_file", overtaken)
    if not has_locks:
        monkeypatch.setattr("fcntl.flock", no_lock)
    with contextlib.nullcontext() if has_locks else pytest.raises(OSError, match="cannot write"):
        thinly.save(models[1], tmp_path, shard_bytes=700)
    assert which(tmp_path, models) == int(has_locks)
