import os
import random
import shutil
import struct
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import gguf
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from hybrid.errors import HybridError
from hybrid.formats import gguf_file
from hybrid.formats.gguf_file import open_model_file
from tests.formats.files import V, sample, weights, write_reference


@pytest.fixture
def path(tmp_path):
    return sample(tmp_path / "model.gguf")


def refused(path, message):
    with pytest.raises(HybridError, match=message) as error:
        open_model_file(path)
    assert str(path.parent) in str(error.value)


def patch_record(path, name, skip, data):
    """Overwrite bytes `skip` after a tensor's or key's name."""
    content = bytearray(path.read_bytes())
    start = content.index(name) + len(name) + skip
    content[start : start + len(data)] = data
    path.write_bytes(content)


def test_tensors_equal_the_gguf_package(path):
    model = open_model_file(path)
    expected = gguf.GGUFReader(path).tensors
    assert list(model.tensors) == [tensor.name for tensor in expected]
    for theirs in expected:
        ours = model.tensors[theirs.name]
        assert (ours.type, ours.shape, ours.nbytes) == (
            theirs.tensor_type.name,
            tuple(theirs.shape[::-1]),
            theirs.n_bytes,
        )
        assert ours.read().tobytes() == theirs.data.tobytes()
        assert_array_equal(ours.floats(), gguf.dequantize(theirs.data, theirs.tensor_type).reshape(ours.rows, -1))


def test_metadata_and_its_typed_getter(path):
    model = open_model_file(path)
    assert model.get("n.UINT64", int) == model.get("n.INT8", float) == 7
    assert (model.get("f64", float), model.get("flag", bool), model.get("text", str)) == (0.1, True, "猫🙂")
    assert [word.encode("utf-8", "surrogateescape") for word in model.get("words", list)] == [b"a", b"", b"\xff\xfe"]
    assert model.get("shorts", np.ndarray).tolist() == [1, -2, 3]
    assert model.get("absent", int, None) is None
    for key, kind in [("absent", int), ("flag", int), ("f32", int), ("shorts", list), ("text", float)]:
        with pytest.raises(HybridError, match=rf"model\.gguf.* {key} "):
            model.get(key, kind)


@pytest.mark.parametrize("positional", [True, False])
def test_rows_slices_buffers_and_threads(path, monkeypatch, positional):
    if not positional:
        monkeypatch.delattr(os, "preadv", raising=False)  # as on Windows
    tensor = open_model_file(path).tensors["experts"]
    whole = tensor.read()
    assert whole.shape == (6, 34)
    buffer = np.zeros(1000, np.int32)
    assert np.shares_memory(tensor.read(1, 3, buffer), buffer)
    assert_array_equal(tensor.read(1, 3, buffer), whole[1:3])
    assert_array_equal(tensor.slice_rows(2, 5).floats(1), tensor.floats()[3:5])
    assert tensor.floats(2, 2).shape == (0, 32)
    with ThreadPoolExecutor(4) as pool:
        rows = list(pool.map(lambda i: tensor.read(i % 6, i % 6 + 1)[0], range(600)))
    assert_array_equal(rows, np.tile(whole, (100, 1)))
    with pytest.raises(IndexError):
        tensor.read(5, 7)


def test_version_2_loads(path):
    patch_record(path, b"GGUF", 0, struct.pack("<I", 2))
    assert len(open_model_file(path).tensors) == 3


def test_powerinfer_files_load(shared):
    model = open_model_file(shared / "powerinfer/models/llama-q4_0.powerinfer.gguf")
    assert model.powerinfer
    assert model.tensors["blk.0.ffn_down_t.weight"].type == "Q4_0"


@pytest.mark.parametrize("whole_bytes", [0, 1 << 30])
def test_hash_follows_content_and_not_names(tmp_path, monkeypatch, whole_bytes):
    monkeypatch.setattr(gguf_file, "_HASH_WHOLE_BYTES", whole_bytes)
    base = write_reference(tmp_path / "a.gguf", {"x": weights(0, 99, 256), "y": weights(1, 99, 256)})
    tuned = write_reference(tmp_path / "b.gguf", {"x": weights(0, 99, 256), "y": weights(1, 99, 256) * 1.001})
    copy = shutil.copy(base, tmp_path / "c.bin")
    a, b, c = (open_model_file(file).content_hash() for file in (base, tuned, copy))
    assert a == c != b


def test_every_truncation_is_called_incomplete(path):
    content = path.read_bytes()
    for length in range(1, len(content) - 32):  # the last bytes are padding
        path.write_bytes(content[:length])
        refused(path, "incomplete")


def test_a_file_that_shrinks_later(path):
    model = open_model_file(path)
    os.truncate(path, 100)
    with pytest.raises(HybridError, match="became shorter"):
        model.tensors["matrix"].read()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n", "Git LFS pointer.*real file"),
        (b"\xef\xbb\xbf\r\n<!DOCTYPE html><html></html>", "HTML page.*real file"),
        ("<html><body>".encode("utf-16"), "HTML page"),
        (b"tjgg\3\0\0\0" + bytes(32), "GGJT version 3.*Convert"),
        (b"GGUF\1\0\0\0" + bytes(32), "version 1.*Convert"),
        (b"GGUF\0\0\0\3" + bytes(32), "big-endian"),
        (b"GGUF\x09\0\0\0" + bytes(32), "version 9"),
        (struct.pack("<Q", 8) + b'{"a": 1}', "safetensors"),
        (b"PK\3\4" + bytes(32), "zip"),
        (b"hello world", "not a GGUF"),
        (b"GGUF\3\0\0\0" + struct.pack("<QQ", 1 << 60, 0), "damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_foreign_files_are_named(path, content, message):
    path.write_bytes(content)
    refused(path, message)


def test_folder_and_missing_file(tmp_path):
    refused(tmp_path, "a folder")
    refused(tmp_path / "absent.gguf", "no such file")


@pytest.mark.parametrize(
    ("name", "skip", "data", "message"),
    [
        (b"matrix", 20, struct.pack("<I", 133), "'matrix' has the unknown type 133"),
        (b"matrix", 0, struct.pack("<I", 9), "9 dimensions"),
        (b"matrix", 4, struct.pack("<Q", 33), "impossible shape"),
        (b"matrix", 4, struct.pack("<QQ", 0, 1 << 62), "impossible shape"),
        (b"matrix", 24, struct.pack("<Q", 0), "overlaps"),
        (b"matrix", 24, struct.pack("<Q", 1 << 63), "incomplete"),
        (b"words", 8, struct.pack("<Q", 1 << 40), "too long"),
        (b"shorts", 8, struct.pack("<Q", 1 << 40), "damaged"),
    ],
)
def test_impossible_fields(path, name, skip, data, message):
    patch_record(path, name, skip, data)
    refused(path, message)


def test_alignment_must_be_a_power_of_two(tmp_path):
    refused(write_reference(tmp_path / "m.gguf", {}, [("general.alignment", 0, V.UINT32)]), "power of two")


def test_shards(tmp_path, path):
    sample(tmp_path / "split.gguf", split_max_tensors=1)
    first, second, third = sorted(tmp_path.glob("split-*"))
    whole = open_model_file(path)
    for given in (first, second):
        model = open_model_file(given)
        assert model.path == first
        assert model.get("text", str) == "猫🙂"
        assert {n: t.read().tobytes() for n, t in model.tensors.items()} == {
            n: t.read().tobytes() for n, t in whole.tensors.items()
        }
    refused(shutil.copy(second, tmp_path / "renamed.gguf"), "shard 2 of 3.*-00002-of-00003")
    shutil.copy(second, third)
    refused(first, "not shard 3")
    third.unlink()
    refused(first, "split-00003-of-00003.gguf: shard 3 of 3 is missing")


def test_fuzzed_headers_load_or_are_refused_in_bounded_memory(path):
    content = path.read_bytes()
    header_bytes = content.index(b"experts") + 48
    rng = random.Random(0)
    loaded = 0
    tracemalloc.start()
    try:
        for _ in range(2000):
            mutant = bytearray(content)
            for _ in range(rng.randint(1, 3)):
                start, size = rng.randrange(header_bytes), rng.choice([1, 4, 8])
                value = rng.choice([0, 1, 8, 9, rng.randrange(64), 1 << rng.randrange(64), -1, rng.getrandbits(64)])
                mutant[start : start + rng.choice([size] * 9 + [0])] = (value % 256**size).to_bytes(size, "little")
            path.write_bytes(mutant)
            try:
                model = open_model_file(path)
                model.content_hash()
                for tensor in model.tensors.values():
                    assert tensor.floats().shape == (tensor.rows, tensor.width)
                loaded += 1
            except HybridError as error:
                assert str(error).startswith(str(path))
        assert tracemalloc.get_traced_memory()[1] < 16 << 20
    finally:
        tracemalloc.stop()
    assert 50 < loaded < 1500
