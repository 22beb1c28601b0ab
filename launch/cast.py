"""Casts a checkpoint to MXFP8: `torchrun --nproc-per-node 4 launch/cast.py --help`."""

from mxshard.cast_checkpoint import main

if __name__ == "__main__":
    main()
