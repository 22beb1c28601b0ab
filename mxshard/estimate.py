"""`python -m mxshard.estimate`: the expected step of a job, with and without mxshard."""

from mxshard.cli.estimate_program import main

if __name__ == "__main__":
    main()
