"""`python -m mxshard.estimate`: the same program as `mxshard estimate`."""

from mxshard.cli.estimate_program import main

if __name__ == "__main__":
    main()
