"""What the other folders share: the model and its optimizers, the ranks, the rates and evaluation."""
