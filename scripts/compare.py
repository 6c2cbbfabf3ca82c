"""The same as `perceptron-torch compare`."""

from perceptron_torch.cli import run_as_program

if __name__ == "__main__":
    run_as_program("compare")
