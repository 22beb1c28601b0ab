"""Averaging and sharding the gradients. A sharded parameter's gradient goes through these states in a step:

    state       param.grad     the gradient is in          what moves it on
    empty       see below      nowhere                     a backward pass
    autograd's  a tensor       param.grad                  its bucket is complete (to queued), or the pass ends (local)
    local       a stand-in     LocalGradients.held         another pass (to autograd's), or a sync (pending)
    queued      a stand-in     LocalGradients._queued      its reduce-scatter starts: in the pass, or else in a sync
    pending     a stand-in     a reduce-scatter's buffer   a wait for that work
    averaged    a stand-in     GradientShares.flats        step() or zero_grad(), to empty; later passes add to it

When empty, `param.grad` is None or a stand-in. Anything else that is found in a stand-in's place was put there by the
caller, and replaces the gradient. A parameter that is left out of `params` stays local until a sync all-reduces it.

Only a step's first pass outside `no_sync` queues buckets. `OverlapDecision` says whether their reduce-scatters start
during that pass. They carry the same values either way, so the sums never depend on it.

A sync is collective. `step`, `clip_grad_norm_`, a read of a stand-in, and another optimizer's step on left-out
parameters each start one. The ranks all-reduce which buckets are unsent, reduce-scatter those, and repeat until
nothing is left, so they may use different parameters and run different numbers of passes. An ordinary step needs one
all-reduce. A rank that does not read joins the readers' syncs from its own next one, and repeats the edits it missed.
"""
