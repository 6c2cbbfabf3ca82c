"""Two commands that want one folder."""

import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

from perceptron_torch.training import folder, recorded_run

TRAIN = "train --data.source and --trainer.max_epochs 1 --output run"


@pytest.mark.parametrize("line", [TRAIN, f"{TRAIN} --resume", "compare --output run"])
def test_a_folder_in_use_is_refused(cli, line):
    with folder.claimed("run", "other"):
        assert "another run is using run" in cli(line, status=1)
    assert not list(Path("run").glob("[a-z]*"))


@pytest.mark.parametrize("option", ["", "--resume"])
def test_a_run_that_finished_while_this_one_read_its_data_is_kept(cli, option):
    load_dataset = recorded_run.load_dataset

    def slowly(*arguments):
        Path("run").mkdir()
        Path("run", folder.CHECKPOINT).write_text("theirs")
        return load_dataset(*arguments)

    with mock.patch.object(recorded_run, "load_dataset", slowly):
        assert ("another run" if option else "not empty") in cli(f"{TRAIN} {option}", status=1)
    assert Path("run", folder.CHECKPOINT).read_text() == "theirs"


def test_a_killed_run_leaves_its_folder_free(cli):
    program = """
from perceptron_torch.training import folder
with folder.claimed("run", "other"):
    print("held", flush=True)
    input()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program], **pipes) as other:
        assert other.stdout.readline().strip() == b"held"
        assert "another run" in cli(TRAIN, status=1)
        other.kill()
    assert "Saved in run" in cli(TRAIN)
