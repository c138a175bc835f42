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

from kit.callbacks import hooks

PAGE = Path(__file__).parents[1] / "docs" / "recipes.md"


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    names = {"__name__": __name__}
    with contextlib.chdir(tmp_path_factory.mktemp("recipes")), checked_first():
        names["directory"] = Path.cwd()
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


def test_plain_transformers_writes_what_validation_scored(page):
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    model = AutoModelForSeq2SeqLM.from_pretrained(page.directory / "sorter")
    tokenizer, texts = AutoTokenizer.from_pretrained(page.directory / "sorter"), page.numbers[:100]
    tokens = model.generate(**tokenizer(texts, padding=True, return_tensors="pt"), max_new_tokens=6)
    written = tokenizer.batch_decode(tokens, skip_special_tokens=True)
    exact = sum(a == "".join(sorted(set(b))) for a, b in zip(written, texts, strict=True)) / 100
    assert max(page.seq2seq.history["val/exact"]) == pytest.approx(exact) and exact > 0.8
    predicted = page.seq2seq.predict(page.bucketed(texts))
    assert [tokenizer.decode(each, skip_special_tokens=True) for each in predicted] == written


def weights_after(page, build, data, stops, **options):
    """Train in one go for each of `stops`, each time with new objects, as a requeued job does."""
    for stop in stops:
        torch.manual_seed(0)
        stopping = hooks(
            on_step_end=lambda trainer, _, at=stop: trainer.step == at and trainer.stop()
        )
        trainer = page.Trainer(build(), seed=0, callbacks=[stopping], verbose=False)
        trainer.train(
            data(trainer.estimator), session_name=str(stops), resume_latest=True, **options
        )
    return trainer.estimator.state_dict()


def test_length_buckets_pad_little_and_resume_exactly(page):
    loader = page.bucketed(page.numbers)
    assert torch.cat([each["attention_mask"].flatten() for each in loader]).float().mean() > 0.95
    short = page.bucketed(page.numbers[:200])
    runs = [
        weights_after(page, page.Seq2Seq, lambda _: short, stops, max_epochs=2)
        for stops in ((0,), (5, 0))
    ]
    torch.testing.assert_close(*runs, rtol=0, atol=0)


def test_the_averaged_diffusion_model_draws_digits_of_all_kinds(page):
    last = page.diffusion.history[-1]
    assert last["val_ema/loss"] < last["val/loss"]
    distances, nearest = torch.cdist((page.samples + 1) / 2, page.x).min(1)
    shuffled_pixels = page.x.gather(0, torch.randint(len(page.x), (200, 64)))
    assert distances.mean() < 0.75 * torch.cdist(shuffled_pixels, page.x).amin(1).mean()
    assert len(page.y[nearest].unique()) >= 9


def test_the_agent_takes_a_shortest_way(page):
    place = page.START
    for _ in range(6):
        place, is_goal = page.move(place, page.agent.act(place))
    assert is_goal


@pytest.mark.parametrize("stops", [(1, 0), (20, 0), (33, 34, 61, 0)])
def test_the_replay_buffer_resumes_bit_for_bit(page, stops):
    def replay(agent):
        stream = page.Replay(agent, capacity=30)
        stream.steps = 400  # From here on, the weights choose most actions.
        return stream

    options = {"lr": 0.05, "max_steps": 80, "steps_per_epoch": 20}
    runs = [weights_after(page, page.Dqn, replay, each, **options) for each in ((0,), stops)]
    torch.testing.assert_close(*runs, rtol=0, atol=0)


def test_the_model_is_rebuilt_from_the_command_lines_settings(page):
    assert page.configured.config == {"width": 32, "dropout": 0.1, "lr": 0.01}
    states = page.rebuilt.estimator.state_dict(), page.configured.estimator.state_dict()
    torch.testing.assert_close(*states, rtol=0, atol=0)
