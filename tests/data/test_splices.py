"""Splices of held-out samples, which show the errors that a sure classifier hides."""

import numpy as np
import pytest

import ai_quant
from ai_quant.data.splices import spliced
from tests.support import rules
from tests.support.nets import Net


def sentence(word, length):
    mask = (np.arange(16) < length).astype(np.int32)[None]
    return "", {"ids": word * mask, "mask": mask}


def test_a_splice_takes_the_same_stretch_of_every_input():
    samples = [sentence(1, 5), sentence(2, 9), sentence(3, 7)]
    found = list(spliced(samples, 40, seed=0))
    assert len(found) == 40 and found[:3] == samples
    for _, feed in found[3:]:
        assert np.array_equal(feed["ids"] > 0, feed["mask"] == 1)
        assert not any(np.array_equal(feed["ids"], own["ids"]) for _, own in samples)
    assert samples[0][1]["ids"].sum() == 5


@pytest.mark.parametrize(
    "samples",
    [
        [sentence(1, 5)],
        [sentence(1, 5), sentence(1, 5)],
        [sentence(1, 5), ("other", sentence(2, 9)[1])],
        [("", {"x": np.full((1, width), width)}) for width in (16, 20)],
        [("", {"x": np.full((1, 16), i), "size": np.array([i])}) for i in (1, 2)],
        [("", {"box": np.full((16, 4), i)}) for i in (1, 2)],
        [("", {"x": np.float32(i)[...]}) for i in (1, 2)],
        [("", {"text": np.full((1, 16), word)}) for word in (b"a", b"b")],
    ],
    ids=["one", "equal", "signatures", "lengths", "shapes", "short", "scalars", "strings"],
)
def test_samples_that_a_splice_might_spoil_stay_as_they_are(samples):
    assert len(list(spliced(samples, 40, seed=0))) == len(samples)


def classifier(seed, known=16, has_softmax=True):
    """It is sure of the samples to calibrate on, and unsure of one in five of the others."""
    net = Net(seed)
    prototypes = np.linalg.qr(net.normal(32, 4))[0].T * 6
    classes = np.concatenate([np.arange(known) * 4 // known, net.random.integers(0, 4, 400)])
    values = prototypes[classes] + net.normal(known + 400, 32, scale=0.2)
    values[known::5] = (values[known::5] + prototypes[(classes[known::5] + 1) % 4]) / 2
    logits = net.dense(net.feed("x", values=values[:, None]), weights=0.4 * prototypes)
    return net.model(net.softmax(logits) if has_softmax else logits), *(
        {"x": part} for part in np.split(net.data["x"], [known])
    )


def test_the_search_chooses_by_splices_but_the_verdict_rests_on_real_samples():
    model, seen, _ = classifier(0)
    report = ai_quant.quantize(model, [rules.static(bits=4)], seen, recovery="best").report
    assert "4 held-out samples and their splices" in report.explanation.remarks[0]
    assert report.measurement.evidence.count == 16 and report.verdict.outcome != "kept"
