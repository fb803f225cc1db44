import os
import subprocess
import sys

import pytest
import torch
from models import ROOT


@pytest.mark.skipif(torch.accelerator.is_available(), reason="the device tests run on the GPU here")
def test_the_device_tests_pass_on_a_stand_in():
    """In a process of its own, since the stand-in would become every other test's accelerator."""
    command = [sys.executable, "-m", "pytest", "-p", "stand_in", "-p", "no:cacheprovider", "tests/test_devices.py"]
    environment = os.environ | {"PYTHONPATH": str(ROOT / "tests")}
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "skipped" not in result.stdout
