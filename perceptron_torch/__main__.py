from perceptron_torch.cli import run_as_program

run_as_program()
