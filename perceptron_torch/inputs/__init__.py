"""The forms that rows and targets may take, and the limits on their size."""
