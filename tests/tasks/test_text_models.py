"""Trains transformers' text classifiers on padded token ids."""

import pytest
import torch

from raytrain_app.errors import JobError
from raytrain_app.job.resolver import resolve
from raytrain_app.tasks.text_models import attention_mask
from tests.support.classifiers import save_text_classifier, text_classifier_job, texts
from tests.support.jobs import table_job
from tests.support.pretrained import first_step, model_warnings

pytestmark = pytest.mark.slow
OTHER_LOSS = {"task.loss": "torch.nn:CrossEntropyLoss"}


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return save_text_classifier(tmp_path_factory.mktemp("bert"))


@pytest.mark.parametrize("overrides", [{}, OTHER_LOSS | {"task.padding_id": 0}])
@torch.no_grad()
def test_padding_does_not_change_a_texts_scores(tmp_path, bert, overrides):
    job = text_classifier_job(tmp_path, bert, overrides)
    task, model, _ = first_step(job)
    padded = [row["x"] for row in texts()]
    expected = torch.cat([model(torch.tensor([[each for each in ids if each]])).logits for ids in padded])
    torch.testing.assert_close(torch.tensor(task.predict(model, x=padded)), expected)
    assert (model(torch.tensor(padded)).logits - expected).abs().max() > 0.1
    assert model_warnings(job) == []


def test_a_job_with_another_loss_keeps_its_inputs_and_is_told(tmp_path, bert):
    (warning,) = model_warnings(text_classifier_job(tmp_path, bert, OTHER_LOSS))
    assert "Set task.padding_id to 0" in warning


def test_only_the_ends_of_a_row_are_padding():
    ids = torch.tensor([[5, 2, 5, 2], [2, 2, 5, 5], [2, 2, 2, 2]])
    assert attention_mask(ids, padding_id=2).tolist() == [[1, 1, 1, 0], [0, 0, 1, 1], [0, 0, 0, 0]]


def test_padding_needs_token_ids(tmp_path):
    source = {"path": "tests.support.classifiers:photos"}
    with pytest.raises(JobError, match="x must hold a list of token ids"):
        resolve(table_job(tmp_path / "unused", {"data.sources": [source], "task.padding_id": 0}))
