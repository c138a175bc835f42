import subprocess
import sys
from collections import Counter

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from sklearn.model_selection import KFold, StratifiedGroupKFold

from trainlib import ArrayDataset, BatchedDataset, SequenceDataset

SEEDS = range(16)


def numbered(labels):
    return ArrayDataset(torch.arange(len(labels)), labels)


def ids(data):
    return data.batch(range(len(data)))[0].numpy() if len(data) else np.zeros(0, int)


def problem(seed):
    rng = np.random.default_rng(seed)
    size, classes = rng.integers(40, 400), rng.integers(1, 9)
    labels = rng.choice(classes, size, p=rng.dirichlet(np.ones(classes)))
    fracs = rng.dirichlet(np.ones(rng.integers(2, 5))) + 0.1
    return rng, labels, fracs / fracs.sum()


def assert_partition(parts, size):
    assert sorted(np.concatenate([ids(part) for part in parts])) == list(range(size))


@pytest.mark.parametrize("shuffle", [True, False])
@pytest.mark.parametrize("seed", SEEDS)
def test_a_stratified_split_is_exact(seed, shuffle):
    _, labels, fracs = problem(seed)
    parts = numbered(labels).split(fracs, stratify=1, shuffle=shuffle, seed=seed)
    assert_partition(parts, len(labels))
    for part, frac in zip(parts, fracs, strict=True):
        assert abs(len(part) - frac * len(labels)) < 1
        counts = np.bincount(labels[ids(part)], minlength=labels.max() + 1)
        assert np.abs(counts - np.bincount(labels) * len(part) / len(labels)).max() <= 1 + 1e-9


@pytest.mark.parametrize("seed", SEEDS)
def test_folds_validate_each_item_once(seed):
    rng, labels, _ = problem(seed)
    k = int(rng.integers(2, 8))
    folds = numbered(labels).kfold(k, stratify=1, seed=seed)
    assert_partition([val for _, val in folds], len(labels))
    assert np.ptp([len(val) for _, val in folds]) <= 1
    counts = [np.bincount(labels[ids(val)], minlength=labels.max() + 1) for _, val in folds]
    assert np.ptp(counts, axis=0).max() <= 1
    for fold in folds:
        assert_partition(fold, len(labels))


@pytest.mark.parametrize("stratify", [None, 1])
@pytest.mark.parametrize("seed", range(8))
def test_groups_stay_whole(seed, stratify):
    rng, labels, fracs = problem(seed)
    groups = rng.integers(25, size=len(labels))
    parts = numbered(labels).split(fracs, groups=groups, stratify=stratify, seed=seed)
    assert_partition(parts, len(labels))
    assert sum(len(set(groups[ids(part)])) for part in parts) == len(set(groups))
    for part, frac in zip(parts, fracs, strict=True):
        assert abs(len(part) - frac * len(labels)) <= np.bincount(groups).max()


@pytest.mark.parametrize("count", [40, 3000])
def test_stratified_groups_are_about_as_even_as_scikit_learns(count):
    rng = np.random.default_rng(0)
    groups = rng.integers(count, size=6000)
    labels = (rng.random(6000) < rng.beta(0.5, 2, count)[groups]).astype(int)

    def error(vals):
        return np.abs([np.bincount(labels[val]) - np.bincount(labels) / 5 for val in vals]).max()

    ours = [ids(val) for _, val in numbered(labels).kfold(5, stratify=1, groups=groups)]
    theirs = [val for _, val in StratifiedGroupKFold(5).split(labels, labels, groups)]
    assert error(ours) <= 2 * error(theirs) + 2


@pytest.mark.parametrize("seed", SEEDS)
def test_balancing_reaches_its_size_with_even_repeats(seed):
    rng, labels, _ = problem(seed)
    strategy = ["oversample", "undersample"][seed % 2]
    least, most = [(None, None), (30, None), (None, 20), (10, 50)][rng.integers(4)]
    kept = ids(numbered(labels).balance(1, strategy=strategy, min_size=least, max_size=most))
    sizes = Counter(labels).values()
    wanted = min(max(min(sizes) if seed % 2 else max(sizes), least or 0), most or 10**6)
    assert Counter(labels[kept]) == dict.fromkeys(set(labels), wanted)
    repeats = np.bincount(kept, minlength=len(labels))
    assert all(np.ptp(repeats[labels == label]) <= 1 for label in set(labels))


@pytest.mark.parametrize("seed", SEEDS)
def test_no_order_of_operations_puts_an_item_on_both_sides(seed):
    rng = np.random.default_rng(seed)
    x, y = torch.arange(200), torch.from_numpy(rng.choice(3, 200, p=[0.6, 0.3, 0.1]))
    data = ArrayDataset(x, y)
    operations = [
        lambda d: d.balance(1, seed=seed),
        lambda d: d.balance(1, strategy="undersample", min_size=40),
        lambda d: d + d.subset(rng.integers(len(d), size=30)),
        lambda d: ArrayDataset(x, y).subset(range(50)) + d,
        lambda d: d + ArrayDataset(x + 200, y).balance(1),
        lambda d: d.split([0.8, 0.2], seed=seed)[0],
        lambda d: d.kfold(4, stratify=1)[1][0],
        lambda d: d.with_transform(tuple),
    ]
    data = operations[seed % 3](data)
    for number in rng.permutation(len(operations))[:4]:
        data = operations[number](data)
    groups = rng.integers(20 * len(data), size=len(data))
    options = [{}, {"stratify": 1}, {"groups": groups}, {"shuffle": False}][seed % 4]
    for train, val in [data.split([0.7, 0.3], **options), *data.kfold(3, **options)]:
        assert len(train) + len(val) == len(data) and len(train) and len(val)
        assert not set(ids(train)) & set(ids(val))


def test_split_then_balance():
    labels = np.repeat([0, 1], [90, 10])
    train, val = numbered(labels).split([0.8, 0.2], stratify=1)
    train = train.balance(1)
    assert np.bincount(labels[ids(train)]).tolist() == [72, 72]
    assert np.bincount(labels[ids(val)]).tolist() == [18, 2]
    assert not set(ids(train)) & set(ids(val))


@pytest.mark.parametrize("shuffle", [True, False])
def test_ten_groups_split_eight_and_two(shuffle):
    groups = np.repeat(np.arange(10), 10)
    train, val = numbered(groups).split([0.8, 0.2], groups=1, shuffle=shuffle)
    assert list(Counter(groups[ids(train)]).values()) == [10] * 8
    assert list(Counter(groups[ids(val)]).values()) == [10] * 2


@pytest.mark.slow
def test_a_split_is_the_same_in_a_new_process():
    code = (
        "from trainlib import SequenceDataset\n"
        "data = SequenceDataset([(label,) for label in ['no'] * 80 + ['yes'] * 20])\n"
        "val = data.split([0.8, 0.2], stratify=0)[1].indices.tolist()\n"
    )
    here = {}
    exec(code, here)
    there = subprocess.check_output([sys.executable, "-c", code + "print(val)"], text=True)
    assert there.strip() == str(here["val"])
    assert Counter(index >= 80 for index in here["val"]) == {False: 16, True: 4}


def test_only_the_seed_moves_a_split():
    data = numbered(np.zeros(50))
    state = torch.get_rng_state()
    first, again, other = (data.split([0.5, 0.5], seed=s)[0].indices.tolist() for s in (1, 1, 2))
    assert first == again != other
    assert torch.equal(state, torch.get_rng_state())


def test_in_order_with_a_gap():
    data = numbered(np.zeros(24))
    parts = data.split([0.5, 0, 0.25, 0.25], shuffle=False, gap=2)
    wanted = [range(10), [], range(12, 17), range(19, 24)]
    assert [ids(part).tolist() for part in parts] == [list(each) for each in wanted]
    train, val = data.kfold(3, shuffle=False, gap=2)[1]
    assert ids(val).tolist() == list(range(8, 16))
    assert ids(train).tolist() == [*range(6), *range(18, 24)]


def test_a_gap_counts_items_and_not_their_copies():
    data = numbered(np.zeros(40)).balance(1, min_size=120)
    for train, val in [
        data.split([0.5, 0.5], shuffle=False, gap=4),
        *data.kfold(4, shuffle=False, gap=4),
    ]:
        assert np.abs(ids(train)[:, None] - ids(val)).min() == 5


def test_folds_in_order_match_scikit_learn():
    ours = numbered(np.zeros(23)).kfold(4, shuffle=False)
    for (train, val), theirs in zip(ours, KFold(4).split(range(23)), strict=True):
        assert [ids(train).tolist(), ids(val).tolist()] == [each.tolist() for each in theirs]


RARE = np.arange(100) >= 80
WORDS = np.where(RARE, "rare", "common")
KEYS = {
    "name": "y",
    "function": lambda item: item["y"],
    "function of two values": lambda item: ("all", int(item["y"])),
    "booleans": RARE,
    "tensor": torch.from_numpy(RARE).to(torch.bfloat16),
    "text array": WORDS,
    "text list": WORDS.tolist(),
    "one-hot": np.eye(2)[RARE.astype(int)],
    "large ids": RARE + 2**62,
    "times": RARE.astype(int).astype("datetime64[D]"),
    "pandas with a shuffled index": pd.Series(WORDS, index=np.arange(100)[::-1]),
    "pandas categorical": pd.Series(WORDS, dtype="category"),
    "pandas nullable": pd.Series(RARE, dtype="boolean"),
    "pandas frame": pd.DataFrame({"a": WORDS, "b": 1}),
    "polars": pl.Series(WORDS),
    "polars frame": pl.DataFrame({"a": WORDS, "b": RARE}),
}


@pytest.mark.parametrize("key", KEYS)
def test_every_kind_of_key(key):
    data = ArrayDataset({"y": WORDS})
    for seed in range(3):
        val = data.split([0.8, 0.2], stratify=KEYS[key], seed=seed)[1]
        assert np.bincount(RARE[val.indices]).tolist() == [16, 4]
    assert len(data.balance(KEYS[key])) == 160


def test_several_keys_stratify_their_combinations():
    site = np.arange(100) % 4
    val = ArrayDataset({"y": RARE}).split([0.8, 0.2], stratify=["y", site])[1]
    found = Counter(zip(RARE[val.indices], site[val.indices], strict=True))
    assert found == {(rare, s): 1 if rare else 4 for rare in (False, True) for s in range(4)}


def test_a_class_that_misses_a_part_is_named(caplog):
    caplog.set_level("INFO", "trainlib")
    data = numbered(["cat"] * 97 + ["lynx"] * 3)
    train, val = data.split([0.9, 0.1], stratify=1)
    assert (len(train), len(val)) == (90, 10)
    assert "'lynx'" in caplog.text and "'cat'" not in caplog.text


def test_a_field_key_runs_no_transform_and_decodes_nothing():
    class Photos(BatchedDataset):
        def __len__(self):
            return 100

        def read(self, indices):
            pytest.fail("an item was decoded")

        def read_field(self, field, indices):
            return RARE[indices]

    for source in (Photos(), Photos() + Photos(), SequenceDataset([(r,) for r in RARE])):
        view = source.with_transform(lambda item: pytest.fail("a transform ran"))
        train = view.split([0.8, 0.2], stratify=0)[0]
        assert len(train.balance(0)) == len(source) * 128 // 100


def test_a_field_that_a_transform_adds_is_a_key():
    data = SequenceDataset(range(100)).with_transform(lambda n: {"rare": n >= 80})
    assert len(data.balance("rare")) == 160


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda d: d.split([0.5, 0.4]), "sum to 0.9"),
        (lambda d: d.split([1.5, -0.5]), "at least 0"),
        (lambda d: d.split(0.8), "each part's share"),
        (lambda d: d.split([0.5, 0.5], gap=1), "shuffle=False"),
        (lambda d: d.split([0.5, 0.5], shuffle=False, gap=9), "too few"),
        (lambda d: d.split([0.5, 0.5], groups=np.zeros(10)), "1 groups"),
        (lambda d: d.split([0.5, 0.5], stratify="lables"), "did you mean 'labels'"),
        (lambda d: d.split([0.5, 0.5], stratify=np.zeros(9)), "9 values for 10 items"),
        (lambda d: d.split([0.5, 0.5], groups=["a"] * 9 + [np.nan]), "missing.*position 9"),
        (lambda d: d.split([0.5, 0.5], groups=np.array(["a"] * 9 + [pd.NA])), "missing"),
        (lambda d: d.subset([]).split([0.5, 0.5]), "empty"),
        (lambda d: d.kfold(11), "10 items are too few for 11"),
        (lambda d: d.kfold(1), "at least 2"),
        (lambda d: d.balance("labels", strategy="smote"), "'oversample'"),
        (lambda d: d.balance("labels", min_size=5, max_size=4), "at least 5, not 4"),
    ],
)
def test_bad_arguments_say_why(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(ArrayDataset({"labels": np.arange(10) % 2}))


def uneven_groups(seed):
    """8 classes of 5 groups each."""
    rng = np.random.default_rng(seed)
    groups = np.repeat(np.arange(40), rng.integers(5, 201, 40))
    return groups // 5, groups


@pytest.mark.parametrize("shuffle", [True, False])
def test_every_fold_of_groups_has_every_class(shuffle, caplog):
    for seed in range(12):
        labels, groups = uneven_groups(seed)
        folds = numbered(labels).kfold(5, stratify=1, groups=groups, shuffle=shuffle, seed=seed)
        assert_partition([val for _, val in folds], len(labels))
        assert [len(set(labels[val.indices])) for _, val in folds] == [8] * 5
        assert [len(set(groups[val.indices])) for _, val in folds] == [8] * 5
        if not shuffle:
            assert [set(groups[val.indices] % 5) for _, val in folds] == [{n} for n in range(5)]
    assert not caplog.text


@pytest.mark.parametrize("seed", range(4))
def test_groups_of_several_classes_reach_every_fold(seed):
    rng = np.random.default_rng(seed)
    # Each shuffle of the classes is dealt to four groups, so a split with no hole exists.
    cells = np.concatenate([rng.permutation(8) for _ in range(4)])
    sizes = rng.integers(1, 60, len(cells))
    labels, groups = np.repeat(cells, sizes), np.repeat(np.arange(32) // 2, sizes)
    folds = numbered(labels).kfold(4, stratify=1, groups=groups, seed=seed)
    assert [len(set(labels[val.indices])) for _, val in folds] == [8] * 4
    assert sum(len(set(groups[val.indices])) for _, val in folds) == 16


def test_a_class_with_too_few_groups_is_named(caplog):
    caplog.set_level("INFO", "trainlib")
    labels, groups = uneven_groups(0)
    numbered(labels).kfold(5, stratify=1, groups=np.minimum(groups, 38))
    assert "1 of 8 classes" in caplog.text and "such as 7" in caplog.text


@pytest.mark.parametrize(
    ("key", "is_continuous"),
    [
        (np.linspace(0, 1, 200), True),
        (np.arange(200) * 1000, True),
        (np.arange(200) % 40 / 10, True),
        (np.arange(200) % 40 * 1.0, False),
        (np.arange(200) % 10 / 2, False),
    ],
)
def test_a_continuous_key_can_be_split_by_but_not_balanced(key, is_continuous, caplog):
    data = numbered(key)
    assert list(map(len, data.split([0.5, 0.5], stratify=1))) == [100, 100] and not caplog.text
    if is_continuous:
        with pytest.raises(ValueError, match="put them in bins"):
            data.balance(1)
    else:
        assert len(data.balance(1)) == 200


def test_whole_groups_in_any_order_are_cut_quietly(caplog):
    _, val = numbered(list("ccaabb")).split([0.67, 0.33], groups=1, shuffle=False)
    assert val.indices.tolist() == [4, 5] and not caplog.text
