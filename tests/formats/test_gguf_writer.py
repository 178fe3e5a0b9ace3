import errno
import shutil
from types import SimpleNamespace

import gguf
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from hybrid.errors import HybridError
from hybrid.formats.gguf_file import open_model_file
from hybrid.formats.gguf_writer import NewTensor, copy_metadata, copy_tensor, write_gguf
from tests.formats.files import V, sample, weights


@pytest.mark.parametrize("powerinfer", [False, True])
def test_a_copy_has_the_same_bytes(tmp_path, powerinfer):
    model = open_model_file(sample(tmp_path / "a.gguf"))
    tensors = [copy_tensor(name, tensor) for name, tensor in model.tensors.items()]
    write_gguf(tmp_path / "b.gguf", copy_metadata(model), tensors, powerinfer=powerinfer)
    assert (tmp_path / "b.gguf").read_bytes() == (b"PWRI" if powerinfer else b"GGUF") + model.path.read_bytes()[4:]


def test_python_values_and_pieces(tmp_path):
    values = weights(0, 7, 3)
    tensors = [
        NewTensor("whole", (3, 7), "F32", lambda: values.T),
        NewTensor("pieces", (7, 3), "F32", lambda: (values[:2], values[2:])),
    ]
    keys = {"count": 3, "minus": -3, "big": 1 << 40, "x": 0.5, "ids": [1, 2], "flag": False, "gone": None}
    write_gguf(tmp_path / "m.gguf", keys, tensors)
    reader = gguf.GGUFReader(tmp_path / "m.gguf")
    assert {key: reader.fields[key].types[-1] for key in keys if key in reader.fields} == {
        "count": V.UINT32,
        "minus": V.INT32,
        "big": V.INT64,
        "x": V.FLOAT32,
        "ids": V.INT32,
        "flag": V.BOOL,
    }
    assert_array_equal(reader.tensors[0].data, values.T)
    assert_array_equal(reader.tensors[1].data, values)


@pytest.mark.parametrize(
    ("failure", "raised"), [(KeyboardInterrupt(), KeyboardInterrupt), (OSError(errno.ENOSPC, "full"), HybridError)]
)
def test_a_failure_leaves_the_old_file_alone(tmp_path, failure, raised):
    def pieces():
        yield np.zeros(4, np.float32)
        raise failure

    (target := tmp_path / "m.gguf").write_text("old")
    with pytest.raises(raised):
        write_gguf(target, {}, [NewTensor("x", (2, 4), "F32", pieces)])
    assert list(tmp_path.iterdir()) == [target]
    assert target.read_text() == "old"


def test_too_little_room_is_refused_before_any_work(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1 << 20))
    with pytest.raises(HybridError, match="needs 4 MiB"):
        write_gguf(tmp_path / "m.gguf", {}, [NewTensor("x", (1024, 1024), "F32", pytest.fail)])
    assert not list(tmp_path.iterdir())
