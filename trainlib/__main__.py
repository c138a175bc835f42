"""`python -m trainlib`."""

import sys

from trainlib.cli import main

if __name__ == "__main__":
    sys.exit(main())
