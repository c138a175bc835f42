"""Run each example as its user would, and check what it learnt and wrote."""

import gzip
import re
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from checked_first import checked_first
from sklearn.metrics import f1_score, log_loss, precision_score, recall_score
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from trainlib import ArrayDataset

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run(monkeypatch):
    """Run a script, and give its globals. It is skipped only if its data is not installed."""
    monkeypatch.syspath_prepend(EXAMPLES)

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        try:
            with checked_first():
                return SimpleNamespace(**runpy.run_path(str(EXAMPLES / name), run_name="__main__"))
        except FileNotFoundError as error:
            if "apt install" not in str(error):
                raise
            pytest.skip(str(error))

    return run


def whole(dataset):
    return dataset.batch(range(len(dataset)))


def pictures(trainer, tag):
    return EventAccumulator(trainer.session.tblog_dir, {"images": 0}).Reload().Images(tag)


def test_digits_reaches_96_percent_and_says_where_its_files_are(run, capsys):
    done = run("digits.py")
    inputs, labels = whole(done.test)
    accuracy = (done.trainer.estimator.cpu().eval()(inputs).argmax(1) == labels).float().mean()
    assert accuracy >= 0.96
    printed = capsys.readouterr().out
    assert f"{accuracy:.2%}" in printed
    for directory in (done.trainer.session.chkpt_dir, done.trainer.session.tblog_dir):
        assert directory in printed
        assert any(Path(directory).iterdir())


def test_the_loader_reads_another_directory_or_says_how_to_get_the_files(monkeypatch, tmp_path):
    load = runpy.run_path(str(EXAMPLES / "fashion_data.py"))["load"]
    monkeypatch.setenv("FASHION_MNIST_DIR", str(tmp_path))
    with pytest.raises(FileNotFoundError, match="apt install dataset-fashion-mnist"):
        load("train")
    pixels = np.random.default_rng(0).integers(256, size=(3, 1, 28, 28), dtype=np.uint8)
    Path("train-images-idx3-ubyte.gz").write_bytes(gzip.compress(bytes(16) + pixels.tobytes()))
    Path("train-labels-idx1-ubyte.gz").write_bytes(gzip.compress(bytes(8) + bytes([9, 0, 4])))
    images, labels = load("train")
    torch.testing.assert_close(images, torch.from_numpy(pixels) / 255)
    assert labels.tolist() == [9, 0, 4]
    assert [len(part) for part in load("train", 2)] == [2, 2]


@pytest.mark.parametrize("model", ["cnn", "mlp"])
def test_the_classifier_scores_predicts_and_exports_alike(run, model):
    done = run("fashion_mnist.py", model, "--quick")
    test = whole(done.test)
    guesses = [done.CLASSES.index(name) for name in pd.read_csv("predictions.csv")["class"]]
    assert done.scores["f1"] == pytest.approx(f1_score(test["labels"], guesses, average="weighted"))
    assert done.scores["accuracy"] > 0.6
    with open("classifier.pt2", "rb") as file:
        exported = torch.export.load(file).module()
    assert exported(test["images"]).argmax(1).tolist() == guesses
    assert Path("history.png").read_bytes().startswith(b"\x89PNG")
    assert done.trainer.optimizers[0].param_groups[0]["lr"] < 1e-4  # The cycle has ended.
    assert model == "mlp" or sum(p.numel() for p in done.model.parameters()) < 100_000


def test_cutmix_shares_labels_as_it_shares_pixels(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    augment = runpy.run_path(str(EXAMPLES / "fashion_mnist.py"))["augment"]
    labels = torch.arange(200) % 2
    mixed = augment(
        {"images": labels.view(-1, 1, 1, 1).expand(-1, 1, 28, 28) * 1.0, "labels": labels}
    )
    ink, share = mixed["images"].mean((1, 2, 3)), mixed["labels"][:, 1]
    assert 20 < ((share > 0) & (share < 1)).sum() < 80
    torch.testing.assert_close(mixed["labels"].sum(1), torch.ones(200))
    assert (share - ink).min() > -1e-6
    assert (share - ink).max() <= 55 / 784 + 1e-6  # A shift blanks a row and a column at most.


def test_the_gan_takes_five_critic_steps_to_one_and_draws_samples(run):
    trainer = run("wgan_gp.py", "--quick").trainer
    critic, generator = ({int(s["step"]) for s in o.state.values()} for o in trainer.optimizers)
    assert (critic, generator) == ({trainer.step}, {trainer.step // 5})
    assert trainer.history[-1]["val/distance"] < 0.8 * trainer.history[0]["val/distance"]
    assert [each.step for each in pictures(trainer, "val/samples")] == trainer.history["step"]


def test_the_autoencoder_beats_the_mean_image_and_draws_reconstructions(run):
    done = run("autoencoder.py", "--quick")
    assert done.error < 0.5 * (done.test - done.train.mean(0)).square().mean()
    drawn = pictures(done.trainer, "val/reconstructions")
    assert [(each.height, each.width) for each in drawn] == [(2 * 28, 16 * 28)] * 6


def test_fixmatch_draws_one_to_seven_and_scores_the_average_by_class(run):
    done = run("fixmatch.py", "--quick")
    batch, last = done.both.batch(range(16)), done.trainer.history[-1]
    assert (len(batch["images"]), len(batch["unlabelled"])) == (16, 7 * 16)
    assert not set(done.unlabelled.indices) & {*done.labelled.indices, *done.val.indices}
    assert 0 < last["train/pseudo_labelled"] < 1
    assert last["val_ema/loss"] != last["val/loss"]
    assert min(done.raw["accuracy"], done.averaged["accuracy"]) > 0.65
    truth, guesses = whole(done.test)["labels"], done.trainer.predict(done.test).argmax(1)
    for kind, score in {"precision": precision_score, "recall": recall_score}.items():
        found = [done.averaged[f"class_{kind}_{name}"] for name in done.CLASSES]
        assert found == pytest.approx(score(truth, guesses, average=None))


def skip_without(model):
    from transformers import AutoConfig

    try:
        AutoConfig.from_pretrained(model)
    except OSError as error:
        pytest.skip(f"{model} cannot be downloaded: {error}")


def test_lora_resumes_exactly_keeps_two_bests_and_leaves_an_adapter_for_peft(run, caplog):
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    skip_without("distilbert/distilgpt2")
    done = run("lora.py", "--quick")
    assert re.search(r"resuming session 'lora' from \d+-step-3", caplog.text)
    trainer, history = done.trainer, done.trainer.history
    unbroken = done.new_trainer(done.settings)
    unbroken.train(done.train, **done.options | {"session_name": "unbroken"})
    assert history["step"] == [0, 2, 4, 6]
    assert history["val/perplexity"] == unbroken.history["val/perplexity"]
    files = Path(trainer.checkpoint_path("latest")).iterdir()
    assert sum(file.stat().st_size for file in files) < 2e6  # The base model has 180 MB.
    ranked = sorted([1, 2, 3], key=history["val/perplexity"].__getitem__)
    assert {n for n in ranked if trainer.checkpoint_path(n)} == {*ranked[:2], 3}
    logged = EventAccumulator(trainer.session.tblog_dir).Reload()
    assert [each.step for each in logged.Tensors("val/sample/text_summary")] == [0, 2, 4, 6]

    base = AutoModelForCausalLM.from_pretrained(done.MODEL, n_layer=1)
    adapted, test = PeftModel.from_pretrained(base, "adapter"), whole(done.test)
    logits = adapted(test["tokens"]).logits.double().transpose(1, 2)
    perplexity = torch.nn.functional.cross_entropy(logits, test["labels"]).exp().item()
    assert perplexity == pytest.approx(done.after, rel=1e-4)
    assert done.after < done.before


def test_the_backbone_is_frozen_and_then_trained(run, monkeypatch):
    from trainlib import Trainer

    skip_without("distilbert/distilbert-base-uncased")
    train, moved = Trainer.train, []

    def watched(trainer, *arguments, **options):
        parts = (trainer.estimator.backbone.transformer, trainer.estimator.head)
        before = [next(part.parameters()).clone() for part in parts]
        train(trainer, *arguments, **options)
        moved.append(
            [not next(p.parameters()).equal(b) for p, b in zip(parts, before, strict=True)]
        )

    monkeypatch.setattr(Trainer, "train", watched)
    done = run("text_finetuning.py", "--quick")
    assert moved == [[False, True], [True, True]]
    assert done.trainer.step == -(-len(done.train) // 16)
    assert done.tuned["loss"] < done.frozen["loss"] < np.log(len(done.TOPICS))
    alone = done.trainer.predict(done.val, batch_size=1)  # No padding at all.
    torch.testing.assert_close(done.trainer.predict(done.val), alone, atol=1e-3, rtol=1e-3)


def test_the_tabular_study_matches_boosted_trees_and_its_file_scores_a_new_table(run):
    done = run("tabular.py", "--quick")
    assert done.known["general_health"].isna().any()
    ours, trees = (log_loss(done.truth, each) for each in done.held_out.values())
    assert ours < 1.02 * trees and ours < log_loss(
        done.truth, [done.truth.mean()] * len(done.truth)
    )
    for (train, test), row in zip(done.folds, done.study.results, strict=True):
        assert not set(done.known["person"].iloc[train]) & set(done.known["person"].iloc[test])
        expected = log_loss(done.truth.iloc[test], done.held_out["network"][test])
        assert row["test/loss"] == pytest.approx(expected, rel=1e-4)
    new = ArrayDataset.from_frame(
        done.next_year, inputs=done.INPUTS, categorical=done.CATEGORIES, missing="keep"
    )
    chances, scores = done.study.predict(new).softmax(1)[:, 1], pd.read_csv("scores.csv")
    np.testing.assert_allclose(scores["probability_yes"], chances, atol=1e-5)
    assert scores["sees_doctor"].tolist() == ["yes" if each > 0.5 else "no" for each in chances]
    assert scores["person"].tolist() == done.next_year.index.tolist()
