"""Users' names made safe for folders, addresses and MLflow's filters."""

import hashlib
import json
import re

from sl_tracker.plain import to_plain

_LONGEST = 60


def digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(to_plain(values), sort_keys=True).encode()).hexdigest()[:32]


def slug(*parts: str) -> str:
    """One plain word stays as it is. Anything else gains a digest, so that distinct names stay distinct."""
    word = "-".join(re.findall(r"\w+", " ".join(parts), re.ASCII))[:_LONGEST]
    return word if word and (word,) == parts else f"{word or 'unnamed'}-{digest(*parts)[:6]}"
