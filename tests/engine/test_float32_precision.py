"""Models run in IEEE float32 whatever the caller has set. The settings are readable without a GPU."""

import subprocess
import sys

# In a subprocess, since PyTorch has no public call that restores its defaults. Each statement adds to the last.
SCRIPT = """
import torch
from torch.backends import cuda, cudnn, mkldnn
from advtransfer.engine.devices import reset_torch_modes

OP_SETTINGS = {"cuda": [cuda.matmul, cudnn.conv, cudnn.rnn], "cpu": [mkldnn.matmul, mkldnn.conv, mkldnn.rnn]}

def read_state():
    precisions = [settings.fp32_precision for group in OP_SETTINGS.values() for settings in group]
    return precisions, cudnn.deterministic, cudnn.benchmark

for statement in [
    "pass",
    "torch.backends.fp32_precision = 'tf32'",
    "torch.backends.fp32_precision = 'none'; assert cuda.matmul.fp32_precision == 'none'",
    "cuda.matmul.allow_tf32 = cudnn.benchmark = True",
    "assert cuda.matmul.allow_tf32; torch.set_float32_matmul_precision('medium')",
    "assert torch.get_float32_matmul_precision() == 'medium'; cudnn.conv.fp32_precision = 'ieee'",
]:
    exec(statement)
    expected = read_state()
    for device_type, group in OP_SETTINGS.items():
        with reset_torch_modes(torch.device(device_type)):
            assert {settings.fp32_precision for settings in group} <= {"ieee", "none"}, statement
            assert device_type == "cpu" or (cudnn.deterministic and not cudnn.benchmark), statement
            assert "tf32'" in statement or device_type == "cpu" or not cuda.matmul.allow_tf32, statement
        assert read_state() == expected, statement
"""


def test_reset_torch_modes_suspends_and_restores_reduced_precision():
    result = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
