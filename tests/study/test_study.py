"""`Study`: honest numbers, and the same ones however it is run."""

import json
import math
import os
import shutil
import signal
import sys
from functools import partial
from itertools import count, repeat
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.model_selection import GroupKFold, KFold, RepeatedKFold
from torch.utils.data import DataLoader, TensorDataset

from trainlib import (
    ArrayDataset,
    Callback,
    Session,
    SessionError,
    Study,
    Trainer,
    TrainlibError,
    WindowDataset,
    ZippedDataset,
    plot_history,
)
from trainlib.cli import main
from trainlib.data.loading.inputs import data_input
from trainlib.data.loading.item_keys import ItemKeys
from trainlib.training import checkpointer

from kit.buckets import Bucket, serving
from kit.processes import in_child
from kit.studies import OPTIONS, Classifier, items, studied, table
from kit.trainers import quiet


def whole(data):
    return data.batch(range(len(data)))


def by_hand(width, seed, known, **options):
    torch.manual_seed(seed)
    trainer = quiet(Classifier(width), seed=seed)
    options = {**{k: v for k, v in OPTIONS.items() if k != "folds"}, "lr": 0.1, **options}
    trainer.train(known, **options)
    trainer.load_model("best", ema="val_ema" in options.get("monitor", ""))
    return trainer


@pytest.mark.parametrize("files", [True, False])
@pytest.mark.parametrize("options", [{}, {"ema_decay": 0.7, "monitor": "val_ema/accuracy"}])
def test_it_is_the_loop_that_one_would_write(files, options):
    data, new = items(), items(7, seed=1)
    study = studied(seeds=[3, 5], chkpt_dir="chkpt" if files else None, options=options)
    folds, trainers, expected = data.kfold(2), {}, []
    for width, seed, fold in np.ndindex(2, 2, 2):
        width, seed = [4, 8][width], [3, 5][seed]
        trainer = trainers[width, seed, fold] = by_hand(width, seed, folds[fold][0], **options)
        row = trainer.history[trainer.best_epoch]
        scores = {name: row[name] for name in row if name.startswith("val")}
        tested = trainer.evaluate(folds[fold][1], batch_size=16)
        scores |= {f"test/{name}": value for name, value in tested.items()}
        about = {"width": width, "lr": 0.1, "seed": seed, "fold": fold, "error": None}
        expected.append({**about, "best_epoch": trainer.best_epoch, **scores})
    assert table(study) == expected
    assert bool(os.listdir()) == files

    grouped = pd.DataFrame(study.results).groupby("width")
    summary = pd.DataFrame(study.summary()).set_index("width")
    assert summary["runs"].tolist() == [4, 4]
    for name in scores:
        np.testing.assert_allclose(summary[name], grouped[name].mean())
        np.testing.assert_allclose(summary[f"{name}_std"], grouped[name].std(), atol=1e-12)
    best = summary["val_ema/accuracy"].idxmax() if options else summary["val/loss"].idxmin()
    assert study.best == {"width": best, "lr": 0.1}

    members = {key[1:]: each for key, each in trainers.items() if key[0] == best}
    outputs = torch.stack([each.predict(new) for each in members.values()])
    torch.testing.assert_close(study.predict(new), outputs.mean(0))
    torch.testing.assert_close(
        torch.stack([m(whole(new)["x"]) for m in study.estimators()]), outputs
    )
    held_out = torch.zeros(90, 2)
    for (_, fold), trainer in members.items():
        held_out[folds[fold][1].indices.copy()] += trainer.predict(folds[fold][1]) / 2
    torch.testing.assert_close(study.out_of_fold(), held_out)


class Watched(Classifier):
    """Notes every item that training or early stopping has shown it."""

    built = ()

    def __init__(self, train_data):
        super().__init__()
        self.given, self.trained, self.scored = set(whole(train_data)["index"].tolist()), set(), []
        Watched.built += (self,)

    def loss(self, x, y, index):
        if self.training:
            self.trained |= set(index.tolist())
        else:
            self.scored.append(set(index.tolist()))
        return super().loss(x, y)


@pytest.mark.parametrize("key", ["array", "function"])
def test_no_group_is_in_two_of_a_members_parts(key):
    Watched.built, order = (), np.random.default_rng(0).permutation(90)
    groups = order // 3 if key == "array" else lambda item: int(item["index"]) // 3
    options = {"dataset_split_kwargs": {"groups": groups, "stratify": "y"}, "batch_size": 99}
    options |= {"dataset_balance_kwargs": {"by": whole(items())["y"][order].numpy()}, "folds": 3}
    studied(Watched, items().subset(order), {**options, "eval_train": "none"}, grid=None)
    tests = []
    for member in Watched.built:
        *stopping, test = member.scored
        assert all(each == stopping[0] for each in stopping) and member.given == member.trained
        parts = [{index // 3 for index in part} for part in (member.trained, stopping[0], test)]
        assert sorted(group for part in parts for group in part) == list(range(30))
        tests += test
    assert sorted(tests) == list(range(90))


@pytest.mark.slow
@pytest.mark.parametrize("repeats", ["copies", "groups", "undeclared"])
def test_on_noise_with_repeated_rows_the_score_is_chance(repeats):
    """Unless nothing says that they are repeats, which shows that the model can learn them."""
    rows = np.arange(150).repeat(4)
    data, options = items(150, noise=True).subset(rows), {"folds": 3, "monitor": "val/accuracy"}
    if repeats != "copies":
        data = ArrayDataset(whole(data))
    if repeats == "groups":
        options["dataset_split_kwargs"] = {"groups": "index"}
    options |= {"max_epochs": 40, "stop_after_epochs": None, "batch_size": 128, "val_frac": 0.15}
    grid = {"width": [128], "dropout": [0.0], "lr": [0.03, 0.1]}
    study = studied(data=data, options=options, grid=grid, chkpt_dir=None)
    accuracy = (study.out_of_fold().argmax(1) == whole(data)["y"]).float().mean().item()
    (row,) = [each for each in study.summary() if each["lr"] == study.best["lr"]]
    assert accuracy == pytest.approx(row["test/accuracy"], abs=0.01)
    assert accuracy > 0.8 if repeats == "undeclared" else abs(accuracy - 0.5) < 0.1
    assert (row["val/accuracy"] > 0.8) == (repeats == "undeclared")


def test_the_best_point_does_not_follow_the_test_scores():
    study = studied()
    worse = next(row for row in study.results if row["width"] != study.best["width"])
    file = Path(worse["session"], "result.json")
    result = json.loads(file.read_text())
    result["scores"] |= {"test/loss": -100, "test/accuracy": 100}
    file.write_text(json.dumps(result))
    assert studied().best == study.best


def test_given_folds_that_repeat_or_leave_items_out():
    pairs = list(RepeatedKFold(n_splits=2, n_repeats=2, random_state=0).split(np.arange(80)))
    study = studied(options={"folds": iter(pairs)}, grid={"lr": [0.1]})
    expected = torch.zeros(90, 2).index_fill_(0, torch.arange(80, 90), math.nan)
    for (_, test), member in zip(pairs, study.estimators(), strict=True):
        expected[test] += member(whole(items())["x"][test]).detach() / 2
    torch.testing.assert_close(study.out_of_fold(), expected, equal_nan=True)


@pytest.mark.parametrize("splitter", [KFold(2), GroupKFold(2)])
def test_given_folds_that_divide_a_group_are_refused(splitter):
    groups = np.arange(90) % 10
    pairs = splitter.split(groups, groups=groups if isinstance(splitter, GroupKFold) else None)
    options = {"folds": pairs, "dataset_split_kwargs": {"groups": groups}}
    if isinstance(splitter, GroupKFold):
        assert len(studied(grid=None, options=options).results) == 2
    else:
        with pytest.raises(ValueError, match="fold 0 has 10 groups in both its parts"):
            studied(grid=None, options=options)


@pytest.mark.parametrize("root", ["chkpt", None])
def test_the_ensemble_takes_columns_by_name(root):
    fields, names = whole(items()), list("abcdef")
    frame = pd.DataFrame(fields["x"].numpy(), columns=names).assign(y=fields["y"].numpy())
    study = studied(data=ArrayDataset.from_frame(frame, x=names, y="y"), chkpt_dir=root)
    in_order, reordered = (ArrayDataset.from_frame(frame, x=each) for each in (names, names[::-1]))
    assert torch.equal(study.predict(reordered), study.predict(in_order))


def test_without_folds_there_is_no_test_and_without_validation_no_best():
    study = studied(options={"folds": None}, seeds=2)
    assert not any("test" in name for name in study.summary()[0]) and len(study.estimators()) == 2
    with pytest.raises(ValueError, match="out_of_fold needs folds"):
        study.out_of_fold()
    with pytest.raises(ValueError, match="all need one monitor"):
        studied(name="t", options={"val_frac": 0}).predict(items())
    assert studied(name="u", grid=None, options={"val_frac": 0}).predict(items()).shape == (90, 2)


def test_the_test_part_gets_the_validation_transform():
    def blank(item):
        return {**item, "x": item["x"] * 0}

    outputs = studied(options={"val_transform": blank}, grid=None).out_of_fold()
    assert len(outputs.round(decimals=4).unique(dim=0)) == 2


# Running it again.


class Counted(Classifier):
    widths = ()

    def __init__(self, width):
        super().__init__(width)
        Counted.widths += (width,)


def test_finished_members_are_skipped_and_a_wider_grid_adds_the_new_ones():
    first, Counted.widths = studied(Counted), ()
    assert studied(Counted).results == first.results
    assert Counted.widths == (4, 8)  # Each point is built once, to compare the models.
    Counted.widths = ()
    wider = studied(Counted, grid={"lr": [0.1], "width": [2, 8]}, options={"keep_last": 1})
    assert sorted(Counted.widths) == [2, 2, 8] and wider.results[2:] == first.results[2:]
    session = Session.open(first.results[0]["session"])
    assert (session.name, session.config) == (
        "lr=0.1,width=4,seed=0,fold=0",
        {"width": 4, "lr": 0.1},
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data": items(seed=1)}, "the data's fingerprint was"),
        ({"options": {"folds": 3}}, "the folds' fingerprint was"),
        ({"options": {"folds": KFold(2).split(np.arange(90))}}, "the folds' fingerprint was"),
        ({"options": {"max_epochs": 9}}, "max_epochs was 4 and is 9"),
    ],
)
def test_members_of_other_data_or_options_are_never_mixed(changes, message):
    studied(grid=None)
    with pytest.raises(SessionError, match=message):
        studied(grid=None, **changes)


def test_other_aux_data_is_other_data():
    expected = table(studied(grid=None, options={"aux_loaders": {"late": items(seed=1)}}))
    assert table(studied(grid=None, options={"aux_loaders": {"late": items(seed=1)}})) == expected
    with pytest.raises(SessionError, match="the data's fingerprint was"):
        studied(grid=None, options={"aux_loaders": {"late": items(seed=2)}})


def test_one_corrected_value_anywhere_is_other_data():
    studied(grid=None)
    for row in range(90):
        fields = whole(items())
        fields["y"][row] = 1 - fields["y"][row]
        with pytest.raises(SessionError, match="the data's values"):
            studied(grid=None, data=ArrayDataset(fields))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda fields: items(5) + ArrayDataset(fields),
        lambda fields: ZippedDataset(items(), ArrayDataset(fields)),
        lambda fields: DataLoader(TensorDataset(*fields.values()), 16),
        lambda fields: [{k: v[at : at + 1] for k, v in fields.items()} for at in range(90)],
    ],
)
def test_the_checksum_sees_into_sums_zips_loaders_and_lists(wrap):
    def checksum(fields):
        return data_input(wrap(fields), "the data", 1, {}).checksum(ItemKeys())

    changed = whole(items())
    changed["x"][41, 2] = 0
    assert checksum(whole(items())) == checksum(whole(items())) != checksum(changed)


def test_a_memory_map_of_the_same_array_is_the_same_data():
    expected, fields = table(studied(grid=None)), whole(items())
    np.save("x.npy", fields["x"].numpy())
    mapped = ArrayDataset({**fields, "x": np.load("x.npy", mmap_mode="r")})
    assert table(studied(grid=None, data=mapped)) == expected


def test_a_change_outside_the_studys_subset_is_the_same_data():
    expected, fields = table(studied(grid=None, data=items().subset(range(80)))), whole(items())
    fields["x"][85] = 0
    assert table(studied(grid=None, data=ArrayDataset(fields).subset(range(80)))) == expected


def test_without_a_name_each_call_makes_a_study_of_its_own():
    study = studied(name=None, grid=None)
    first = study.name
    study.train(items(), **OPTIONS)
    assert sorted(os.listdir("chkpt")) == [first, study.name]


def killed_at(moment):
    counter = count()

    def hook(event, arguments):
        is_change = event in ("os.rename", "os.remove", "os.mkdir")
        if is_change and "chkpt" in str(arguments[0]) and next(counter) == moment:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(hook)
    studied(grid={"lr": [0.3]}, options={"max_epochs": 3, "stop_after_epochs": 1})


@pytest.mark.slow
def test_killed_at_any_moment_and_run_again_it_ends_with_the_same_table(caplog):
    settings = {"grid": {"lr": [0.3]}, "options": {"max_epochs": 3, "stop_after_epochs": 1}}
    expected = table(studied(chkpt_dir=None, **settings))
    for moment in count():
        if (code := in_child(killed_at, moment)) == 0:
            break
        assert code == -signal.SIGKILL
        assert table(studied(**settings)) == expected, moment
        shutil.rmtree("chkpt")
    assert moment > 30 and not caplog.messages


# Jobs.


class Reporting(Classifier):
    """Tells from inside a job what the job has."""

    def __init__(self, train_data):
        super().__init__()
        address = train_data._source._columns["wide"].values.data_ptr()
        maps = (line.split() for line in Path("/proc/self/maps").read_text().splitlines())
        spans = ((*(int(each, 16) for each in line[0].split("-")), line[-1]) for line in maps)
        self.is_mapped = any(
            low <= address < high and "joblib" in file for low, high, file in spans
        )

    def metrics(self):
        return {"mapped": self.is_mapped, "threads": torch.get_num_threads(), "pid": os.getpid()}


@pytest.mark.slow
def test_results_do_not_depend_on_the_jobs(one_thread):
    build = lambda width: Classifier(width)  # noqa: E731  As in a notebook, it has no name to import.
    in_jobs, alone = studied(build, n_jobs=2, seeds=2), studied(build, seeds=2, chkpt_dir=None)
    assert table(in_jobs) == table(alone)
    assert in_jobs.out_of_fold().equal(alone.out_of_fold())


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_jobs_share_the_cores_and_map_large_tensors():
    data = ArrayDataset({**whole(items()), "wide": torch.ones(90, 10_000, dtype=torch.bfloat16)})
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("OMP_NUM_THREADS", raising=False)
        results = studied(Reporting, data, grid=None, n_jobs=2, chkpt_dir=None).results
    for row in results:
        assert row["test/mapped"] == 1 and row["test/pid"] != os.getpid()
        assert row["test/threads"] <= max(1, joblib.cpu_count() // 2)


@pytest.mark.slow
def test_in_a_bucket():
    with serving() as server:
        bucket = Bucket(server)
        settings = {"chkpt_dir": bucket.url, "chkpt_kwargs": {"storage_options": bucket.options}}
        study = studied(grid=None, **settings)
        assert study.out_of_fold().equal(studied(grid=None, **settings).out_of_fold())
        assert main(["compare", f"{bucket.url}/s"]) == 0
    assert table(study) == table(studied(grid=None, chkpt_dir=None)) and os.listdir() == []


# Failures and mistakes.


class Own(Callback):
    def __init__(self):
        self.starts = 0

    def on_train_start(self, trainer):
        self.starts += 1
        assert self.starts == 1
        if (trainer.config["width"], trainer.session.name[-1]) == (8, "1"):
            raise ZeroDivisionError("planted")


def test_a_failed_member_gets_its_error_and_its_point_cannot_be_best(caplog):
    grid = {"width": [8, 1], "lr": [0.1]}
    study = studied(callbacks=[Own()], grid=grid)
    assert [row["error"] for row in study.results] == [
        None,
        "ZeroDivisionError: planted",
        None,
        None,
    ]
    assert [row["runs"] for row in study.summary()] == [1, 2] and study.best["width"] == 1
    (message,) = caplog.messages
    assert "lr=0.1,width=8,seed=0,fold=1" in message and "ZeroDivisionError: planted" in message
    assert table(studied(grid=grid)) == table(studied(grid=grid, chkpt_dir=None))


def test_if_all_fail_it_raises_with_the_place():
    with pytest.raises(TrainlibError, match=r"(?s)all 4 members have failed.*in forward.*shapes"):
        studied(data=ArrayDataset({"x": torch.ones(20, 3), "y": torch.ones(20).long()}))


def test_a_model_that_is_made_once_is_refused():
    model = Classifier()
    with pytest.raises(TrainlibError, match="for another member before"):
        studied(lambda: model, grid=None)


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"grid": {"widht": [1]}}, TypeError, "did you mean 'width'"),
        ({"grid": {"width": 8}}, TypeError, r"must list its values, as in \[8\]"),
        ({"grid": {"width": []}}, ValueError, "has no point"),
        ({"grid": {"seed": [1]}}, ValueError, "sets 'seed' itself"),
        ({"grid": {"width": [lambda: 1, lambda: 2]}}, ValueError, "both recorded as"),
        ({"grid": {"lr": [0.1, -1]}}, ValueError, "lr must be at least 0"),
        ({"grid": {"max_epochs": [1]}}, TypeError, "is in the grid"),
        ({"build": lambda depth: None, "grid": None}, TypeError, "missing a required argument"),
        ({"build": Classifier()}, TypeError, "already made"),
        ({"seed": 1}, TypeError, r"pass seeds="),
        ({"presision": "bf16"}, TypeError, "did you mean 'precision'"),
        ({"options": {"resume_latest": True}}, TypeError, "give it a name"),
        ({"options": {"folds": KFold(2)}}, TypeError, r"what its split\(X, y\) gives"),
        ({"options": {"folds": [([0, 1], [1, 2])]}}, ValueError, "1 items, copies of them"),
        (
            {"grid": {k: range(100_000) for k in ("width", "lr")}},
            ValueError,
            "10,000,000,000 points",
        ),
        ({"grid": {"width": count()}}, ValueError, "at most 100,000 members"),
        ({"seeds": 20240101}, ValueError, r"at most 100,000 members.*seeds=\[7\] is one seed"),
        ({"seeds": range(10**12)}, ValueError, "at most 100,000 members"),
        (
            {"seeds": 20_000, "options": {"folds": 3}},
            ValueError,
            "2 points x 20,000 seeds x 3 folds",
        ),
        ({"options": {"folds": 10**9}}, ValueError, "more than 10,000 folds"),
        ({"options": {"folds": repeat(([0], [1]))}}, ValueError, "more than 10,000 folds"),
        ({"name": "a\x1b[2J\nb"}, ValueError, r"'a\\x1b\[2J\\nb' must be one directory's name"),
        ({"data": [whole(items())]}, TypeError, "map-style dataset"),
    ],
)
def test_mistakes_are_named_before_any_work(settings, error, message):
    with pytest.raises(error, match=message):
        studied(**settings)
    assert os.listdir() == []


@pytest.mark.parametrize("data", [items(), WindowDataset(torch.ones(99, 1), 4, 1)])
def test_a_datasets_own_folds_have_the_same_limit(data):
    with pytest.raises(ValueError, match="more than 10,000 folds"):
        data.kfold(10**9)


@pytest.mark.parametrize("name", ["study.json", "seed=0/result.json"])
def test_any_edit_to_a_studys_file_is_harmless_or_an_error_that_names_it(name, capsys):
    def edits(value):
        yield from (None, "x\x1b[2J\n", 10**400, [1], {}, {"../x\x1b\0": {"point": {}}})
        if isinstance(value, dict):
            for key in value.keys() - {"settings", "identity"}:
                yield {other: value[other] for other in value if other != key}
                yield from ({**value, key: each} for each in edits(value[key]))
            yield from ({**value, key: 1} for key in value.keys() & {"settings", "identity"})

    settings = {"grid": None, "options": {"folds": None, "max_epochs": 1}}
    studied(**settings)
    file, refused = Path("chkpt/s", name), 0
    for text in ["", "{", "[" * 10**5, *map(json.dumps, edits(json.loads(file.read_text())))]:
        file.write_text(text)
        if main(["compare", "s"]) == 0:
            study = studied(**settings)
            assert study.best == {} and study.summary()[0]["runs"] == 1
        else:
            refused += 1
            assert name in capsys.readouterr().err
            with pytest.raises(SessionError, match=name) as caught:
                studied(**settings)
            assert str(caught.value).isprintable()
    assert refused > 30


def test_escape_codes_in_values_and_errors_stay_text(capsys, caplog):
    text = "a\x1b[2J\nb"

    def build(tag):
        if tag != f"{text}!":
            raise ValueError(tag)
        return Classifier()

    options = {"folds": None, "max_epochs": 1}
    study = studied(build, grid={"tag": [text, f"{text}!"]}, options=options, verbose=True)
    assert study.results[0]["error"] == f"ValueError: {text}"
    assert main(["compare", "s"]) == 0
    with pytest.raises(TrainlibError) as caught:
        studied(build, grid={"tag": [text]}, options=options)
    tables = [repr(study.results), repr(study.summary()), study.results._repr_html_()]
    for shown in [*tables, capsys.readouterr().out, str(caught.value), *caplog.messages]:
        assert r"a\x1b[2J\nb" in shown and "\x1b" not in shown and "\nb" not in shown


def tagged(tag):
    return Classifier()


def test_any_text_is_a_value_and_each_gets_a_directory_of_its_own():
    tags = ["../up", "a b", "a_b", "A_b", "1", 1, "\x1b[31m", "é" * 300]
    study = studied(tagged, grid={"tag": tags}, options={"folds": None, "max_epochs": 1})
    assert [Session.open(row["session"]).config["tag"] for row in study.results] == tags
    assert len({path.name.lower() for path in Path("chkpt/s").iterdir() if path.is_dir()}) == 8
    assert "\x1b" not in str(study.summary())


# What it shows.


def test_a_line_for_each_member_and_each_warning_once(capsys, caplog):
    options = {"dataset_split_kwargs": {"stratify": np.arange(90) == 0}}
    study = studied(verbose=True, options=options, seeds=2)
    lines = capsys.readouterr().out.splitlines()
    assert lines[0] == "Study s  8 members" and len(lines) == 9
    assert lines[-1].startswith("8/8  lr=0.1,width=8,seed=1,fold=1  val/loss 0.")
    assert len(caplog.messages) <= 3  # Of the folds, of their record, and of all the members.
    head, first, _ = str(study.summary()).splitlines()
    row = study.summary()[0]
    assert head.split()[:4] == ["width", "lr", "runs", "val/loss"]
    assert f"{row['val/loss']:.4g} ± {row['val/loss_std']:.2g}" in first


def test_one_bar_in_a_terminal(capsys, monkeypatch):
    monkeypatch.setattr("trainlib.study.progress.is_interactive", lambda: True)
    studied(verbose=True)
    printed = capsys.readouterr().out
    assert printed.count("\n") == 2 and all(f"{done}/4" in printed for done in range(5))


def test_compare_and_the_plot_show_each_points_mean_and_spread(capsys):
    study = studied(seeds=2, options={"stop_after_epochs": None})
    for arguments in (["s"], ["chkpt/s"], []):
        assert main(["compare", *arguments, "--json"]) == 0
        assert json.loads(capsys.readouterr().out) == study.summary()
    assert main(["ls"]) == main(["ls", "s"]) == main(["verify"]) == main(["plot", "s"]) == 0
    printed = capsys.readouterr().out
    assert "chkpt/s is a study" in printed and printed.count("sound") == 8
    for given in (study, "chkpt/s"):
        figure = plot_history(given, metrics=["val/loss"])
        (axes,) = figure.axes
        assert [text.get_text() for text in figure.legends[0].get_texts()][1:] == [
            "width=4",
            "width=8",
        ]
        for index, (line, band) in enumerate(zip(axes.lines, axes.collections, strict=True)):
            rows = study.results[4 * index :][:4]
            curves = np.array([Session.open(row["session"]).history["val/loss"] for row in rows])
            np.testing.assert_allclose(line.get_ydata(), curves.mean(0))
            mean, spread = curves.mean(0), curves.std(0, ddof=1)
            edges = np.clip([mean - spread, mean + spread], curves.min(0), curves.max(0))
            x, y = band.get_paths()[0].vertices.T
            drawn = [(y[x == at].min(), y[x == at].max()) for at in line.get_xdata()]
            np.testing.assert_allclose(drawn, edges.T)


def test_a_pruned_trial_is_not_listed_as_failed(capsys):
    optuna = pytest.importorskip("optuna")

    class Prune(Callback):
        def on_epoch_end(self, trainer, row):
            if row["epoch"]:
                raise optuna.TrialPruned

    with pytest.raises(optuna.TrialPruned):
        Trainer(Classifier(), callbacks=[Prune()]).train(items())
    assert "Pruned after epoch 1" in capsys.readouterr().out
    assert main(["ls", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)[0]["state"] == "pruned"


def test_results_are_asked_for_too_early():
    with pytest.raises(RuntimeError, match="call train"):
        Study(partial(Classifier, 4)).summary()


def test_members_save_by_the_clock_unless_told_otherwise(monkeypatch):
    monkeypatch.setattr(checkpointer, "monotonic", lambda: 0.0)
    options = {"max_epochs": 5, "stop_after_epochs": None}
    by_clock = studied(options=options)
    by_epoch = studied(options={**options, "chkpt_every": 1}, name="each")
    assert table(by_clock) == table(by_epoch)
    for name, counts in [("s", {1, 2}), ("each", {5})]:
        members = [path for path in Path("chkpt", name).iterdir() if path.is_dir()]
        assert members and {len(list(each.glob("0*"))) for each in members} <= counts
