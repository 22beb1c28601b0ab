"""`python -m mxshard`: the same as the `mxshard` command."""

from mxshard.cli.commands import main

if __name__ == "__main__":
    main()
