"""`python -m mxshard`: describes the installation, and checks it."""

from mxshard.cli.check_program import main

if __name__ == "__main__":
    main()
