"""`python -m multientry`."""

import sys

from multientry.cli import main

sys.exit(main())
