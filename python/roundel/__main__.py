"""`python -m roundel`, the same as the `roundel` command."""

import sys

from roundel._cli.main import main

if __name__ == "__main__":
    sys.exit(main())
