"""The same as `perceptron-torch train`."""

import sys

from perceptron_torch.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
