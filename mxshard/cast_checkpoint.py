"""`python -m mxshard.cast_checkpoint`: the same program as `mxshard cast`."""

from mxshard.cli.cast_program import main

if __name__ == "__main__":
    main()
