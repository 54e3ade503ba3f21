"""How further inputs, such as a setting, a data mixture or the number of experts, move the loss."""
