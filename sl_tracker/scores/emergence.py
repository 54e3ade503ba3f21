"""Scores that need k right steps in a row. They grow as p^k, so they seem to jump while p rises smoothly."""

import re

# "recall@5" and "acc@5" count a hit among five guesses, which is another thing.
_STEPS = re.compile(r"(?:(?:exact_?match|(?<![a-z])em|correct)@(\d{1,3})|(?<!\d)(\d{1,3})[ _-]?steps?)$")


def steps_in_name(name: str) -> int:
    """5 for "exact_match@5" or "addition_5_steps"; 1 for a name that states no steps."""
    match = _STEPS.search(name.lower())
    return max(int(match[1] or match[2]), 1) if match else 1
