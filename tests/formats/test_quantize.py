import hashlib

import gguf
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from hybrid.errors import HybridError
from hybrid.formats import gguf_writer
from hybrid.formats.encode import encode
from hybrid.formats.gguf_file import open_model_file
from hybrid.formats.quantize import TYPES, quantize
from tests.formats.files import V, weights, write_reference


def decoded(raw, type_name):
    return gguf.dequantize(raw, gguf.GGMLQuantizationType[type_name])


def types(path):
    return {name.removesuffix(".weight"): tensor.type for name, tensor in open_model_file(path).tensors.items()}


@pytest.mark.parametrize("type_name", [name for name in TYPES if name != "Q6_K"])
def test_bytes_equal_the_gguf_package(type_name):
    values = weights(0, 64, 256) * np.logspace(-6, 3, 64, dtype=np.float32)[:, None]
    values[0] = 0
    values[1] = np.resize([127, 0.5, -0.5, 1.5, -2.5, -127, 0.49999997, 64], 256)  # ties, and both extremes
    expected = gguf.quantize(values, gguf.GGMLQuantizationType[type_name])
    assert_array_equal(encode(values, type_name), expected.view(np.uint8))


@pytest.mark.parametrize("scale", [1e-3, 1, 1e3])
def test_q6_k_loses_less_than_llama_cpp(scale):
    values = weights(0, 256, 512) * np.float32(scale)
    # On normal values llama.cpp's quantiser loses 0.0178.
    assert np.std(decoded(encode(values, "Q6_K"), "Q6_K") - values) < 0.0170 * scale


@pytest.mark.parametrize("type_name", TYPES)
def test_zeros_denormals_and_the_largest_values(type_name):
    values = np.repeat(np.array([[0], [-0.0], [1e-42], [-1e-30], [65504], [-65504]], np.float32), 256, axis=1)
    np.testing.assert_allclose(decoded(encode(values, type_name), type_name), values, rtol=0.01, atol=1e-5)


def test_the_bytes_are_the_same_on_every_machine():
    steps = np.arange(64 * 256, dtype=np.int64)
    values = ((steps * steps * 7919 % 20011 - 10005) * (steps % 7 + 1) / 2**20).astype(np.float32).reshape(64, 256)
    digest = hashlib.sha256(b"".join(encode(values, type_name).tobytes() for type_name in TYPES))
    assert digest.hexdigest()[:16] == "cee96bb626b7dfb6"


@pytest.fixture
def source(tmp_path):
    shapes = {
        "token_embd.weight": (9, 256),
        "output_norm.weight": (256,),
        "blk.0.attn_k.weight": (7, 256),
        "blk.0.ffn_gate_inp.weight": (4, 256),
        "blk.0.ffn_up_exps.bias": (4, 32),
        "blk.0.ffn_down_exps.weight": (4, 5, 96),
        "blk.0.ffn_down.weight": (5, 100),
    }
    return write_reference(tmp_path / "in.gguf", {name: weights(0, *shape) for name, shape in shapes.items()})


@pytest.mark.parametrize(
    ("type_name", "expected"),
    [
        ("q4_0", "Q6_K F32 Q4_0 F32 F32 Q4_0 F16"),
        ("Q8_0", "Q8_0 F32 Q8_0 F32 F32 Q8_0 F16"),
        ("Q6_K", "Q6_K F32 Q6_K F32 F32 Q8_0 F16"),
        ("BF16", "BF16 F32 BF16 F32 F32 BF16 BF16"),
    ],
)
def test_each_tensor_gets_its_type(source, tmp_path, monkeypatch, type_name, expected):
    monkeypatch.setattr(gguf_writer, "PIECE_VALUES", 100)  # many pieces, which must stay in order
    quantize(source, tmp_path / "out.gguf", type_name)
    assert " ".join(types(tmp_path / "out.gguf").values()) == expected
    before = open_model_file(source)
    for name, tensor in open_model_file(tmp_path / "out.gguf").tensors.items():
        assert_array_equal(tensor.read(), encode(before.tensors[name].floats(), tensor.type))


def test_untied_narrow_model_with_eight_experts(tmp_path):
    tensors = {f"{name}.weight": weights(0, 3, 576) for name in ("token_embd", "output", "blk.0.attn_v")}
    write_reference(tmp_path / "in.gguf", tensors, [("llama.expert_count", 8, V.UINT32)])
    quantize(tmp_path / "in.gguf", tmp_path / "out.gguf", "Q4_0")
    assert types(tmp_path / "out.gguf") == {"token_embd": "Q4_0", "output": "Q8_0", "blk.0.attn_v": "Q8_0"}


def test_powerinfer_files_come_out_as_from_powerinfer(shared, tmp_path):
    theirs = open_model_file(shared / "powerinfer/models/llama-q4_0.powerinfer.gguf")
    quantize(theirs.path, tmp_path / "f32.gguf", "F32")
    quantize(tmp_path / "f32.gguf", tmp_path / "out.gguf", "Q4_0")
    ours = open_model_file(tmp_path / "out.gguf")
    assert ours.powerinfer
    assert types(ours.path) == types(theirs.path)
    for name, tensor in theirs.tensors.items():
        if tensor.type != "Q6_K":
            assert_array_equal(ours.tensors[name].floats(), tensor.floats())


def test_rounding_twice_is_announced(source, tmp_path, caplog):
    quantize(source, tmp_path / "q8.gguf", "Q8_0")
    assert "rounded twice" not in caplog.text
    quantize(tmp_path / "q8.gguf", tmp_path / "q4.gguf", "Q4_0")
    assert "rounded twice" in caplog.text


@pytest.mark.parametrize(
    ("value", "type_name", "message"),
    [(np.nan, "Q8_0", "NaN"), (-np.inf, "Q4_0", "infinity"), (np.nan, "F32", "NaN"), (1e6, "F16", "too large")],
)
def test_bad_weights_are_refused_by_name(tmp_path, value, type_name, message):
    values = weights(0, 4, 64)
    values[3, 5] = value
    source = write_reference(tmp_path / "in.gguf", {"blk.0.ffn_up.weight": values})
    with pytest.raises(HybridError, match=rf"in\.gguf.*blk\.0\.ffn_up\.weight.*{message}"):
        quantize(source, tmp_path / "out.gguf", type_name)
    assert list(tmp_path.iterdir()) == [source]


def test_bad_requests(source, tmp_path):
    (tmp_path / "link.gguf").hardlink_to(source)
    for target, type_name, message in [
        (source, "Q8_0", "is read from this file"),
        (tmp_path / "link.gguf", "Q8_0", "is read from this file"),
        (tmp_path / "out.gguf", "Q4_K_M", "'Q4_K_M'.*Q8_0"),
        (tmp_path / "absent/out.gguf", "Q8_0", "cannot write"),
        (tmp_path, "Q8_0", "folder"),
    ]:
        with pytest.raises(HybridError, match=message):
            quantize(source, target, type_name)
