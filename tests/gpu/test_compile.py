"""Every kernel compiles for real GPUs, to exact arithmetic. The interpreter cannot show that."""

import os
import subprocess
import sys

import pytest

from tests.conftest import ROOT
from tools.compile_kernels import FORBIDDEN


@pytest.mark.parametrize("arch", [86, 90])
def test_every_kernel_compiles_to_exact_ptx(arch):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment |= {"PYTHONPATH": str(ROOT), "TRITON_CACHE_DIR": str(ROOT / ".pytest_cache" / "triton")}
    command = [sys.executable, ROOT / "tools" / "compile_kernels.py", "--arch", str(arch)]
    done = subprocess.run(command, capture_output=True, text=True, env=environment, check=False)
    assert done.returncode == 0, done.stderr
    assert f"sm_{arch} matmul" in done.stdout


def test_the_check_knows_inexact_instructions():
    inexact = "fma.rn.f32 ex2.approx.f32 div.full.f32 cvt.rni.ftz.f32.f32 atom.global.gpu.relaxed.add.f32 add.f32"
    exact = "mul.rn.f32 div.rn.f32 sqrt.rn.f32 mad.lo.s32 atom.global.gpu.relaxed.add.u64"
    assert all(map(FORBIDDEN.search, inexact.split())) and not any(map(FORBIDDEN.search, exact.split()))
