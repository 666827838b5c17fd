import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fl_app.config.schema import TaskConfig
from fl_app.errors import ConfigError
from fl_app.tasks.partition import mirrored, partition

LABELS = np.arange(6000) % 10
KINDS = ["iid", "dirichlet", "labels", "quantity"]


def counts(clients, labels=LABELS, split=None, **settings):
    split = split or partition(labels, clients, TaskConfig.model_validate(settings), 0)
    return np.array([np.bincount(labels[split.rows(i)], minlength=10) for i in range(clients)])


@given(
    st.sampled_from(KINDS), st.integers(5, 90), st.integers(10, 60), st.sampled_from([1e-3, 1, 1e6])
)
def test_every_example_has_one_owner_even_among_more_clients(kind, clients, size, alpha):
    split = partition(LABELS[:size], clients, TaskConfig(partition=kind, alpha=alpha), size)
    rows = np.concatenate([split.rows(client) for client in range(clients)])
    assert sorted(rows) == list(range(size))


def test_iid_is_even():
    assert set(counts(7, partition="iid").sum(1)) == {857, 858}


def test_a_smaller_alpha_skews_labels_or_sizes_more():
    def purity(table):
        return table.max(1).sum() / table.sum()

    assert purity(counts(10, alpha=0.05)) > 0.6 > purity(counts(10, alpha=1))
    assert purity(counts(10, alpha=1000)) < 0.12
    uneven = counts(10, partition="quantity", alpha=0.2)
    assert uneven.sum(1).std() > 400
    assert purity(uneven) < 0.15


@pytest.mark.parametrize("each", [1, 2, 3, 10])
def test_labels_gives_each_client_that_many(each):
    held = counts(20, partition="labels", **{"labels-per-client": each}) > 0
    assert set(held.sum(1)) == {each}
    assert held.any(0).all()


def test_more_labels_than_there_are_is_refused():
    with pytest.raises(ConfigError, match="only 10 labels"):
        counts(3, partition="labels", **{"labels-per-client": 11})


def test_held_out_examples_follow_each_clients_mix():
    split = partition(LABELS, 10, TaskConfig(), 0)
    held_out = counts(10, LABELS[:1000], mirrored(LABELS[:1000], LABELS, split, 0))
    assert np.abs(held_out - counts(10, split=split) / 6).max() <= 1


@pytest.mark.parametrize("kind", KINDS)
def test_drawn_clients_do_not_depend_on_the_population(kind):
    config = TaskConfig.model_validate({"partition": kind, "examples-per-client": 30})
    few, many = (partition(LABELS, clients, config, 0) for clients in (200, 10**7))
    assert np.array_equal(few.rows(3), many.rows(3))
    assert counts(200, split=few).sum(1).mean() == pytest.approx(30, rel=0.25)
