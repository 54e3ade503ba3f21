"""Records the steps of a window, repeats them in a branch, and checks that the replay was faithful."""
