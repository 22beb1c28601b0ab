"""Hooks before any optimizer's step are held weakly, and can be removed at any time."""

import torch

from mxshard.runtime.step_hooks import before_any_step


def test_hooks_run_in_order_and_can_go_during_a_step():
    calls = []

    class Listener:
        def __init__(self, name):
            self.name, self.remove = name, before_any_step(self.notice)

        def notice(self, optimizer):
            calls.append(self.name)
            listeners["removed"].remove()
            listeners.pop("dropped", None)

    listeners = {name: Listener(name) for name in ("first", "removed", "dropped", "last")}
    torch.optim.SGD([torch.zeros(1, requires_grad=True)]).step()
    assert calls == ["first", "last"]
    for listener in listeners.values():
        listener.remove()
