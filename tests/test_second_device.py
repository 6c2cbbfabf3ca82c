"""Runs `second_device_checks.py` in a process of its own; `second_device.py` says why."""

import subprocess
import sys
from pathlib import Path


def test_everything_works_on_a_simulated_device():
    checks = Path(__file__).with_name("second_device_checks.py")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", checks]
    run = subprocess.run(command, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stdout + run.stderr
