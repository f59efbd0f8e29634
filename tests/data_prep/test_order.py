import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from data_prep.errors import DataError
from data_prep.order import BalancedSampler, GroupedSampler, epoch_order, evaluation_batches, lane_sampler, share


def in_shards(samples, shards):
    return np.arange(samples) * shards // samples


@st.composite
def layouts(draw):
    samples = draw(st.integers(1, 3000))
    return in_shards(samples, draw(st.integers(1, min(60, samples)))), draw(st.integers(1, min(300, samples)))


@given(layouts(), st.integers(0, 9), st.integers(0, 9), st.none() | st.integers(2, 5000))
def test_no_sample_twice_and_less_than_a_batch_left_out(layout, seed, epoch, window):
    shard_of, batch = layout
    order = epoch_order(shard_of, seed, epoch, batch, window=window)
    assert order.shape[1] == batch and len(np.unique(order)) == order.size
    assert len(shard_of) - batch < order.size and order.min() >= 0 and order.max() < len(shard_of)
    assert np.array_equal(order, epoch_order(shard_of, seed, epoch, batch, window=window))


@given(st.integers(1, 500), st.integers(1, 64))
def test_ranks_slices_tile_the_batch_in_pairs(batch, ranks):
    ranks = min(ranks, (batch + 1) // 2)
    slices = [range(batch)[share(batch, rank, ranks)] for rank in range(ranks)]
    assert [slot for part in slices for slot in part] == list(range(batch))
    assert all(part.start % 2 == 0 and len(part) for part in slices)
    assert max(map(len, slices)) - min(map(len, slices)) <= 2


@given(
    st.sampled_from([2, 10, 100, 1000]), st.integers(1, 200), st.sampled_from([16, 64, 128, 1024]), st.integers(0, 9)
)
def test_class_sorted_input_mixes_as_well_as_a_full_shuffle(classes, shards, batch, seed):
    samples = 20_000
    labels = in_shards(samples, classes)
    order = epoch_order(in_shards(samples, shards), seed, 0, batch)
    shuffled = np.random.default_rng(seed).permutation(samples)[: order.size].reshape(order.shape)
    ours, full = (np.mean([len(set(row)) for row in labels[batches].tolist()]) for batches in (order, shuffled))
    assert ours >= 0.95 * full


@pytest.mark.parametrize("shards", [1, 3, 50])
def test_batch_mates_and_mixing_partners_are_new_each_epoch(shards):
    samples, batch = 10_000, 50
    first, second = (epoch_order(in_shards(samples, shards), 0, epoch, batch) for epoch in (0, 1))
    step_of = np.argsort(second.ravel()) // batch
    together_again = np.mean([(step_of[row][:, None] == step_of[row]).sum() - batch for row in first])
    assert together_again < 1.5 * batch * (batch - 1) * batch / samples  # chance, with a margin
    assert (step_of[first[:, 0::2]] == step_of[first[:, 1::2]]).mean() < 0.02


def test_the_samples_left_out_change():
    seen = {sample for epoch in range(8) for sample in epoch_order(in_shards(100, 3), 0, epoch, 32).ravel()}
    assert len(seen) == 100


@pytest.mark.parametrize("nodes", [2, 3, 8])
def test_a_node_reads_only_its_share_of_the_shards(nodes):
    shard_of = in_shards(100_000, 200)
    order = epoch_order(shard_of, 0, 5, 1024)
    for node in range(nodes):
        assert len(np.unique(shard_of[order[:, share(1024, node, nodes)]])) <= 200 / nodes + 8


@given(st.integers(0, 200), st.integers(1, 40), st.integers(1, 16))
def test_evaluation_scores_each_sample_once(samples, batch, ranks):
    batches = [part for rank in range(ranks) for part in evaluation_batches(samples, batch, rank, ranks)]
    assert [sample for part in batches for sample in part] == list(range(samples))
    assert all(0 < len(part) <= batch for part in batches)


@pytest.mark.parametrize("kind", ["plain", "grouped", "balanced"])
def test_a_window_keeps_few_shards_in_use_and_still_mixes_them(kind):
    shard_of, halves = in_shards(200_000, 1000), np.arange(200_000) % 2
    sampler = {"plain": lane_sampler, "grouped": GroupedSampler(halves), "balanced": BalancedSampler(halves)}[kind]
    order = epoch_order(shard_of, 0, 0, 256, sampler, window=8192)
    in_use = set(shard_of[order[:400]].ravel()) & set(shard_of[order[400:]].ravel())
    assert len(in_use) < 3 * 8192 / 200 and len(set(shard_of[order[400]])) > 0.7 * 8192 / 200
    assert (abs(order[:, 0::2] - order[:, 1::2]) <= 2).mean() < 0.05  # mixing partners are not stored neighbours
    if kind == "grouped":
        assert np.mean([len(set(step)) == 1 for step in halves[order]]) > 0.9


def test_the_order_is_the_one_that_stored_runs_continue_with():
    assert epoch_order(in_shards(12, 3), 1, 2, 4).tolist() == [[4, 1, 9, 11], [3, 6, 8, 7], [2, 5, 0, 10]]


def test_a_batch_larger_than_the_set_is_refused():
    with pytest.raises(DataError, match="lower train.batch_size"):
        epoch_order(in_shards(5, 1), 0, 0, 8)


@given(st.lists(st.integers(1, 200), min_size=2, max_size=5), st.integers(0, 99))
def test_a_balanced_epoch_has_each_class_equally_and_its_samples_in_even_turns(counts, seed):
    labels = np.random.default_rng(seed).permutation(np.repeat(np.arange(len(counts)) * 2, counts))
    drawn = epoch_order(np.arange(len(labels)) // 16, seed, 0, 1, BalancedSampler(labels)).ravel()
    uses = np.bincount(drawn, minlength=len(labels))
    assert len(drawn) == len(labels) and np.ptp(np.bincount(labels[drawn])[::2]) <= 1
    assert all(np.ptp(uses[labels == label]) <= 1 for label in set(labels))


def test_every_slot_of_a_balanced_batch_gets_both_classes():
    labels = (np.arange(5100) % 51 == 0).astype(int)
    shares = labels[epoch_order(np.zeros(5100, int), 0, 0, 16, BalancedSampler(labels))].mean(0)
    assert shares.min() > 0.35 and shares.max() < 0.65
