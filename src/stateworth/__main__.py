"""The entry point of `python -m stateworth`, which is the same as the `stateworth` command."""

from stateworth.cli import main

if __name__ == "__main__":
    main()
