"""Small GGUF files made by the `gguf` package, as a reference that is not our own writer."""

import gguf
import numpy as np


def weights(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def write_reference(path, tensors, keys=(), architecture="llama", **options):
    """`tensors` maps a name to float32 values, or to (values, type name). `keys` are add_key_value's arguments."""
    writer = gguf.GGUFWriter(path, architecture, **options)
    for key in keys:
        writer.add_key_value(*key)
    for name, entry in tensors.items():
        if isinstance(entry, tuple):
            kind = gguf.GGMLQuantizationType[entry[1]]
            writer.add_tensor(name, gguf.quantize(entry[0], kind), raw_dtype=kind)
        else:
            writer.add_tensor(name, entry)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


V = gguf.GGUFValueType
EVERY_KIND_OF_KEY = [
    *(
        (f"n.{kind.name}", 7, kind)
        for kind in (V.UINT8, V.INT8, V.UINT16, V.INT16, V.UINT32, V.INT32, V.UINT64, V.INT64)
    ),
    ("f32", 0.5, V.FLOAT32),
    ("f64", 0.1, V.FLOAT64),
    ("flag", True, V.BOOL),
    ("empty", "", V.STRING),
    ("text", "猫🙂", V.STRING),
    ("words", [b"a", b"", b"\xff\xfe"], V.ARRAY, V.STRING),
    ("shorts", [1, -2, 3], V.ARRAY, V.INT16),
    ("flags", [True, False], V.ARRAY, V.BOOL),
]


def sample(path, **options):
    tensors = {"norm": weights(0, 40), "matrix": (weights(1, 5, 64), "Q4_0"), "experts": (weights(2, 2, 3, 32), "Q8_0")}
    return write_reference(path, tensors, EVERY_KIND_OF_KEY, **options)
