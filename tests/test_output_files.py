"""Output never destroys other data, and a damaged model is noticed."""

import csv
import os
import stat
import subprocess
import sys
from pathlib import Path

import pytest
from birds import birds
from trained import fit

from perceptron_torch import load
from perceptron_torch.output import files

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs /dev/stdout or file modes")


@pytest.fixture(autouse=True)
def model(cli):
    return fit(birds().to_csv(index=False))[0]


@posix_only
def test_standard_output_is_appended_to_and_holds_only_rows(cli):
    Path("all.csv").write_text("earlier\n")
    line = "predict --model model --data train.csv"
    with open("all.csv", "a") as file:
        command = [sys.executable, "-m", "perceptron_torch", *line.split(), "--output=/dev/stdout"]
        subprocess.run(command, stdout=file, check=True)
    assert Path("all.csv").read_text() == "earlier\n" + cli(line)


def test_of_two_writers_at_once_one_wins_whole():
    with files.replacing(Path("out")) as first, files.replacing(Path("out")) as second:
        first.write("first")
        second.write("the second")
    assert Path("out").read_text() == "first" and not list(Path().glob(f".*{files.PARTIAL}"))


@pytest.mark.parametrize("name", ["checkpoint.ckpt", "config.yaml", "test_predictions.csv"])
def test_a_runs_files_are_not_overwritten(cli, model, name):
    Path("run").mkdir()
    model.save("run/model.safetensors")
    for each in "config.yaml", name:
        Path("run", each).write_text("kept")
    line = "predict --model run --data train.csv --output run/"
    assert "would overwrite" in cli(line + name, status=1)
    assert Path("run", name).read_text() == "kept"
    assert cli(line + "mine.csv") == cli(line + "mine.csv")


@posix_only
def test_a_private_file_stays_private(cli):
    Path("out.csv").touch(0o600)
    cli("predict --model model --data train.csv --output out.csv")
    assert stat.S_IMODE(Path("out.csv").stat().st_mode) == 0o600


def test_a_carriage_return_in_a_label_is_quoted(cli):
    model, _ = fit("x,y\n" + '1,"a\rb"\n2,c\n' * 9)
    files.write_csv(
        Path("own.csv"), [["label"], *zip(model.predict("train.csv").tolist(), strict=True)]
    )
    cli("predict --model model --data train.csv --no-scores --output out.csv")
    for name in "own.csv", "out.csv":
        with open(name, newline="") as file:
            assert list(csv.reader(file))[1:] == [["a\rb"], ["c"]] * 9


def test_damage_anywhere_in_a_model_is_noticed():
    whole = Path("model").read_bytes()
    flipped = (whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in range(len(whole)))
    for content in whole[:-24] + bytes(24), *flipped:
        Path("other").write_bytes(content)
        with pytest.raises(ValueError, match="damaged"):
            load("other")


def test_help_does_not_import_torch():
    program = """
import sys
from perceptron_torch.cli import main
for command in "predict", "evaluate", "export":
    try:
        main([command, "--help"])
    except SystemExit:
        assert "torch" not in sys.modules
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
