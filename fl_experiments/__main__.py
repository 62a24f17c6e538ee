import sys

from fl_experiments.app.cli import main

if __name__ == "__main__":
    sys.exit(main())
