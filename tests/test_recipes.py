"""Run docs/recipes.md, and check what each recipe learnt against plain torch and scikit-learn."""

import contextlib
import math
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import jaccard_score
from sklearn.neighbors import NearestNeighbors

PAGE = Path(__file__).parents[1] / "docs" / "recipes.md"


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    names = {"__name__": __name__}
    with contextlib.chdir(tmp_path_factory.mktemp("recipes")):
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
