"""Lets the command line run as `python -m sl_tracker`."""

import sys

from sl_tracker.cli.main import main

sys.exit(main())
