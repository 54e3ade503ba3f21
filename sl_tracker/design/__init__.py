"""Which runs to do: a first ladder, and the next runs of a study."""
