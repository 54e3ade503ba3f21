import sys

from sl_tracker.cli.main import main

sys.exit(main())
