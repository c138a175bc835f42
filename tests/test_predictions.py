"""What `predict` gives back: its randomness, how batches are joined, and where they are."""

import torch
import torch.nn.functional as F
from toys import One, quiet, values, variant


def noisy():
    estimator = variant(One, forward=lambda self, x: F.dropout(x, 0.5, training=True))
    return quiet(estimator, seed=3), values(*range(1, 41))


def test_five_calls_give_five_samples_from_the_callers_generator():
    trainer, data = noisy()
    torch.manual_seed(5)
    samples = [trainer.predict(data, batch_size=40) for _ in range(5)]
    after = torch.get_rng_state()
    torch.manual_seed(5)
    torch.testing.assert_close(samples, [F.dropout(torch.arange(1.0, 41), 0.5) for _ in range(5)])
    assert torch.equal(after, torch.get_rng_state())
    assert len({tuple(sample.tolist()) for sample in samples}) == 5


def test_evaluate_keeps_its_own_stream():
    trainer, data = noisy()
    before = torch.get_rng_state()
    score = trainer.evaluate(data)
    assert torch.equal(before, torch.get_rng_state())
    trainer.predict(data)
    assert trainer.evaluate(data) == score
    assert score["loss"] != 20.5  # The mean with nothing dropped.
