"""Every use of torch's private FSDP2 and compiler API. `groups_of` checks that it is as expected.

mxshard replaces a group's `unshard` and `wait_for_unshard`, so that it works for each group and not for each parameter.
FSDP2 keeps its streams, its prefetching, and its all-gather collective.
Sharded parameters stay plain DTensors: optimizers and checkpoints see no change. Only for frozen bytes is the
local tensor of a frozen one replaced.
"""
