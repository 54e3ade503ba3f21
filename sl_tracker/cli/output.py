"""Standard output: one JSON object with --json, and otherwise text for people."""

import argparse
import json
from collections.abc import Mapping

from sl_tracker.plain import to_plain


def emit(args: argparse.Namespace, record: Mapping[str, object], text: str) -> None:
    print(json.dumps(to_plain(record), indent=2, allow_nan=False) if args.json else text)
