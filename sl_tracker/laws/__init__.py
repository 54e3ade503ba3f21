"""The forms of the laws, and published constants."""
