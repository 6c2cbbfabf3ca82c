"""The same as `perceptron-torch compare`."""

import sys

from perceptron_torch.cli import main

if __name__ == "__main__":
    sys.exit(main(["compare", *sys.argv[1:]]))
