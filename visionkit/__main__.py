"""Entry point for `python -m visionkit`."""

from visionkit.cli import main

if __name__ == "__main__":
    main()
