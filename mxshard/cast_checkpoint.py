"""`python -m mxshard.cast_checkpoint`: casts a safetensors checkpoint to MXFP8."""

from mxshard.cli.cast_program import Job, main

__all__ = ["Job", "main"]

if __name__ == "__main__":
    main()
