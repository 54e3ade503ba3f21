"""Recipe against recipe."""
