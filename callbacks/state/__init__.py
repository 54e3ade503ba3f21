"""Finds the state of a training program, copies it and puts it back."""
