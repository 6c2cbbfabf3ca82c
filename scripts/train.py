"""The same as `perceptron-torch train`."""

from perceptron_torch.cli import run_as_program

if __name__ == "__main__":
    run_as_program("train")
