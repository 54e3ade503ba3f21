"""The schedule-aware law: the loss at every step, from the history of the learning rate and the size."""
