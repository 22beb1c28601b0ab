"""The first write to a store barrier stands, and its keys do not pile up."""

import torch.distributed as dist

from mxshard.runtime.store import PASSED, StoreBarrier


class NoWait:
    def read(self, store, key):
        return store.get(key).decode()


def test_a_barrier_passes_until_a_rank_leaves_and_the_last_to_close_deletes_its_keys():
    store = dist.HashStore()
    first, second = StoreBarrier(store, 2, "test"), StoreBarrier(store, 2, "test")
    for _ in range(3):
        first.arrive()
        assert not first.has_passed()
        second.arrive()
        assert first.decide("too late") == second.wait(NoWait()) == PASSED
        assert store.num_keys() == 2
        first.next_round()
        second.next_round()
    first.close("left")
    second.arrive()
    assert second.wait(NoWait()) == "left"
    second.close("left too")
    assert store.num_keys() == 0


def test_ranks_with_different_tags_never_pass():
    store = dist.HashStore()
    first, second = (StoreBarrier(store, 2, "test", tag) for tag in "ab")
    first.arrive()
    second.arrive()
    assert first.decide("left") == second.wait(NoWait()) == "left"
