import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from visionkit.datasets.partition import EXCLUDED_SPLIT, SPLITS, SplitSettings, compute_partition
from visionkit.datasets.splitting import assign_splits, count_groups_per_class, merge_groups
from visionkit.errors import DataError, OptionError

SEEDS = st.integers(0, 10_000)


@st.composite
def generate_grouped_labels(draw):
    """Generate labels and groups; a group may contain multiple classes."""
    rng = np.random.default_rng(draw(SEEDS))
    sample_count = draw(st.integers(1, 200))
    labels = rng.integers(draw(st.integers(1, 6)), size=sample_count)
    groups = rng.integers(draw(st.integers(1, 300)), size=sample_count)
    return labels, merge_groups(groups * 10 + labels if draw(st.booleans()) else groups)


def build_partition(labels, groups=None, user_splits=None, pairs=(), readable_mask=None, **settings):
    labels = np.asarray(labels)
    return compute_partition(
        labels,
        np.arange(len(labels)) if groups is None else np.asarray(groups),
        np.array(pairs, int).reshape(-1, 2),
        None if user_splits is None else np.array(user_splits),
        np.ones(len(labels), bool) if readable_mask is None else readable_mask,
        SplitSettings(**settings),
    )


@given(generate_grouped_labels(), SEEDS)
def test_split_is_complete_deterministic_and_group_disjoint(grouped_labels, seed):
    labels, groups = grouped_labels
    split_names = build_partition(labels, groups, seed=seed).split_names
    assert set(split_names) <= set(SPLITS)
    assert len(set(zip(groups, split_names, strict=True))) == len(set(groups))
    assert set(labels[split_names == "train"]) == set(labels)
    rare_class_mask = count_groups_per_class(labels, groups, labels.max() + 1) < 3
    assert set(split_names[rare_class_mask[labels]]) <= {"train"}
    assert np.array_equal(build_partition(labels, groups, seed=seed).split_names, split_names)


@given(
    st.lists(st.integers(3, 300), min_size=1, max_size=5), st.floats(0.05, 0.3), st.floats(0.05, 0.3), SEEDS
)
def test_split_is_stratified_by_class(class_counts, val_fraction, test_fraction, seed):
    labels = np.repeat(range(len(class_counts)), class_counts)
    split_names = build_partition(labels, val=val_fraction, test=test_fraction, seed=seed).split_names
    for split_name, fraction in zip(
        SPLITS, (1 - val_fraction - test_fraction, val_fraction, test_fraction), strict=True
    ):
        actual_counts = np.bincount(labels[split_names == split_name], minlength=len(class_counts))
        assert actual_counts.min() >= 1
        np.testing.assert_allclose(actual_counts, fraction * np.array(class_counts), atol=2)


@given(SEEDS)
def test_split_is_stratified_with_unequal_group_sizes(seed):
    group_sizes = np.random.default_rng(seed).integers(1, 12, 150)
    groups = np.repeat(range(150), group_sizes)
    split_names = build_partition(groups % 3, groups, seed=seed).split_names
    for label in range(3):
        assert (split_names[groups % 3 == label] == "test").mean() == pytest.approx(0.15, abs=0.04)


@given(st.lists(st.integers(1, 40), min_size=1, max_size=8), st.integers(2, 6), SEEDS)
def test_folds_are_balanced_within_and_across_classes(class_counts, fold_count, seed):
    labels = np.repeat(range(len(class_counts)), class_counts)
    fold_indices = assign_splits(
        labels, np.arange(len(labels)), [1 / fold_count] * fold_count, seed, first_is_training=False
    )
    for label in range(len(class_counts)):
        assert np.ptp(np.bincount(fold_indices[labels == label], minlength=fold_count)) <= 1
    assert np.ptp(np.bincount(fold_indices, minlength=fold_count)) <= 2


def test_split_depends_on_seed():
    assert not np.array_equal(*(build_partition([0, 1] * 50, seed=seed).split_names for seed in (0, 1)))


@given(generate_grouped_labels(), SEEDS)
def test_user_split_is_group_disjoint_and_preserves_test_set(grouped_labels, seed):
    labels, groups = grouped_labels
    user_splits = np.random.default_rng(seed).choice(SPLITS, len(labels), p=[0.8, 0.1, 0.1])
    # Append a training and a test image in singleton groups, so that the split is always valid.
    user_splits = np.append(user_splits, ["train", "test"])
    labels = np.append(labels, [0, 0])
    groups = np.append(groups, groups.max() + np.array([1, 2]))
    partition = build_partition(labels, groups, user_splits)
    included_mask = partition.split_names != EXCLUDED_SPLIT
    assert len(set(zip(groups[included_mask], partition.split_names[included_mask], strict=True))) == len(
        set(groups[included_mask])
    )
    assert np.array_equal(partition.split_names == "test", user_splits == "test")
    assert sorted(index for index, *_ in partition.leaks) == np.flatnonzero(~included_mask).tolist()


@given(SEEDS)
def test_duplicate_pairs_in_long_chain_do_not_span_splits(seed):
    pairs = np.column_stack([np.arange(199), np.arange(1, 200)])
    split_names = build_partition(
        np.arange(200) // 100, np.arange(200) // 5, pairs=pairs, seed=seed
    ).split_names
    assert all(len({*pair_splits} - {EXCLUDED_SPLIT}) <= 1 for pair_splits in split_names[pairs])
    assert (split_names == EXCLUDED_SPLIT).mean() < 0.15


@pytest.mark.parametrize("holdout_split", ["val", "test"])
def test_single_holdout_split_becomes_test_set(holdout_split):
    split_names = build_partition([0, 1] * 30, user_splits=["train"] * 40 + [holdout_split] * 20).split_names
    assert (set(split_names[:40]), set(split_names[40:])) == ({"train", "val"}, {"test"})


def test_invalid_split_inputs_are_rejected():
    with pytest.raises(DataError, match="no readable training images"):
        build_partition([0, 1], readable_mask=np.zeros(2, bool))
    with pytest.raises(DataError, match="Every training image duplicates a held-out image"):
        build_partition([0, 0], [0, 0], ["train", "test"])
    with pytest.raises(OptionError, match=r"`val` and `test` must be >= 0 and sum to < 1; got 0\.5 and 0\.5"):
        SplitSettings(val=0.5, test=0.5)
