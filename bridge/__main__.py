"""`python -m bridge` is `tvmc`."""

import sys

from bridge.cli import main

sys.exit(main())
