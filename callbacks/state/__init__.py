"""Finding, copying and restoring what a step can change."""
