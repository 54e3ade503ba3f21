"""What the Lightning and Transformers callbacks need beyond the core."""
