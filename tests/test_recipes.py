"""Run docs/recipes.md, and check what each recipe learnt against plain torch and scikit-learn."""

import contextlib
import math
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from checked_first import checked_first
from sklearn.metrics import jaccard_score
from sklearn.neighbors import NearestNeighbors

PAGE = Path(__file__).parents[1] / "docs" / "recipes.md"


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    names = {"__name__": __name__}
    with contextlib.chdir(tmp_path_factory.mktemp("recipes")), checked_first():
        for block in re.findall(r"^```python\n(.*?)^```", PAGE.read_text("utf-8"), re.M | re.S):
            exec(compile(block, str(PAGE), "exec"), names)
    return SimpleNamespace(**names)


def whole(dataset):
    return dataset.batch(range(len(dataset)))


def test_the_plain_module_is_trained_in_place(page):
    guesses = page.model.cpu()(page.x).argmax(1)
    assert (guesses == page.y).float().mean() > 0.9


def test_the_detector_logs_its_terms_and_has_no_validation_loss(page):
    history = page.detection.history
    last = history[-1]
    assert last["train/loss"] == pytest.approx(last["train/place"] + last["train/kind"], rel=1e-5)
    assert all(math.isnan(row.get("val/loss", math.nan)) for row in history)
    assert history[0]["val/found"] < 0.3 < 0.7 < history[page.detection.best_epoch]["val/found"]


def test_the_detector_predicts_a_dict_for_each_image_in_order(page):
    scenes = page.scenes.subset(range(10))
    found = page.detection.predict(scenes, batch_size=3)
    expected = page.detection.get_batch_outputs(whole(scenes))
    assert len(found) == 10
    torch.testing.assert_close(found, expected)


def test_segmentation_updates_only_on_batches_with_labels(page):
    trainer = page.Trainer(page.Segmenter(), verbose=False)
    trainer.train(
        page.strokes, batch_size=4, max_epochs=1, val_frac=0, dataloader_kwargs={"shuffle": False}
    )
    labelled = int((page.masks != page.UNKNOWN).view(200, -1).any(1).sum())
    assert 0 < labelled < 200
    assert {int(state["step"]) for state in trainer.optimizers[0].state.values()} == {labelled}


def test_segmentation_scores_are_over_all_labelled_pixels(page):
    scores = page.segmentation.evaluate(page.strokes, batch_size=4)
    logits, known = page.segmentation.predict(page.strokes), page.masks != page.UNKNOWN
    loss = F.cross_entropy(logits, page.masks, ignore_index=page.UNKNOWN)
    assert scores["loss"] == pytest.approx(loss.item(), rel=1e-4)
    assert scores["iou"] == pytest.approx(jaccard_score(page.masks[known], logits.argmax(1)[known]))
    assert scores["iou"] > 0.75


@pytest.mark.parametrize("k", [1, 5])
def test_recall_of_the_restored_best_matches_a_neighbour_search(page, k):
    trainer = page.retrieval
    search = NearestNeighbors(n_neighbors=k).fit(trainer.predict(page.gallery).double())
    nearest = search.kneighbors(trainer.predict(page.queries).double(), return_distance=False)
    hits = whole(page.gallery)["labels"][nearest] == whole(page.queries)["labels"][:, None]
    recall = hits.any(1).float().mean().item()
    assert trainer.history[trainer.best_epoch][f"val/recall@{k}"] == pytest.approx(recall)
    assert recall > max(0.9, trainer.history[0][f"val/recall@{k}"])


def test_the_token_stream_keeps_its_budget_and_beats_the_frequencies(page):
    history = page.language.history
    assert history["step"] == [0, 30, 60, 90]
    shares = page.stream.bincount() / len(page.stream)
    assert history[-1]["val/perplexity"] < 0.8 * torch.special.entr(shares).sum().exp()


def test_the_carried_state_is_a_plain_loops_across_a_resume(page):
    def built():
        torch.manual_seed(0)
        return page.Carrying(32)

    wanted = built()
    optimizer = torch.optim.Adam(wanted.parameters())
    state = torch.zeros(1, 32, 32)
    for batch in page.lanes[:12]:
        outputs, state = wanted.rnn(wanted.embed(batch["tokens"]), state.detach())
        optimizer.zero_grad()
        F.cross_entropy(wanted.head(outputs).transpose(1, 2), batch["targets"]).backward()
        optimizer.step()
    for steps in (5, 12):
        trainer = page.Trainer(built(), verbose=False)
        trainer.train(page.lanes, val_data=page.lanes[:2], max_steps=steps, resume_latest=True)
    torch.testing.assert_close(list(trainer.estimator.parameters()), list(wanted.parameters()))


def test_the_graphs_are_classified(page):
    assert (page.by_graph.predict(page.graphs).argmax(1) == page.y[:500]).float().mean() > 0.6


def test_the_teacher_gives_the_targets_and_learns(page):
    batch = page.with_targets(page.both.batch(range(5)), page.student)
    teacher = page.student.predict(page.ArrayDataset({"inputs": batch["unlabelled"]}), ema=True)
    torch.testing.assert_close(batch["targets"], teacher.softmax(1))
    guesses = page.student.predict(page.held_out, ema=True).argmax(1)
    assert (guesses == whole(page.held_out)["labels"]).float().mean() > 0.85


def test_the_model_is_rebuilt_from_the_command_lines_settings(page):
    assert page.configured.config == {"width": 32, "dropout": 0.1, "lr": 0.01}
    states = page.rebuilt.estimator.state_dict(), page.configured.estimator.state_dict()
    torch.testing.assert_close(*states, rtol=0, atol=0)
