"""Compares the ids, the labels and the loss of each kind of row with those of trl's SFTTrainer."""

import numpy as np
import pytest
import torch
from huggingface_hub import try_to_load_from_cache
from torch.nn.functional import cross_entropy

from tests.data.support import training_samples
from tests.support.language import conversation, prepare_rows, save_tokenizer, stored_rows

pytestmark = pytest.mark.slow

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SYSTEM = {"role": "system", "content": "a"}
CHAT = conversation("a b", "c d", "e", " f g\n")
ROWS = {
    "text": [{"text": "a b c d e f "}, {"text": "h"}],
    "strings": [{"prompt": "a b", "completion": " c d e f"}, {"prompt": "a ", "completion": "b"}],
    "chat completion": [{"prompt": CHAT[:3], "completion": CHAT[3:]}, {"prompt": CHAT[:1], "completion": CHAT[1:2]}],
    "messages": [{"messages": CHAT}, {"messages": [SYSTEM, *CHAT[:2]]}],
    "masks": [{"input_ids": [1, 7, 8, 9, 2], "completion_mask": [0, 0, 1, 1, 1], "assistant_masks": [0, 1, 1, 0, 1]}],
}


@pytest.fixture(scope="module")
def small_tokenizer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    return str(folder), save_tokenizer(folder)


@pytest.fixture(scope="module")
def smollm_tokenizer():
    from transformers import AutoTokenizer

    if not isinstance(try_to_load_from_cache(SMOLLM, "tokenizer.json"), str):
        pytest.skip(f"The tokenizer of {SMOLLM} is not downloaded: run `make models`")
    return SMOLLM, AutoTokenizer.from_pretrained(SMOLLM)


def sft_trainer(folder, tokenizer, rows, **settings):
    from datasets import Dataset
    from transformers import LlamaConfig, LlamaForCausalLM
    from trl import SFTConfig, SFTTrainer

    torch.manual_seed(0)
    shape = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), initializer_range=0.5, **shape))
    config = SFTConfig(folder, use_cpu=True, bf16=False, report_to=[], loss_type="nll", **settings)
    return SFTTrainer(model, config, train_dataset=Dataset.from_list(rows), processing_class=tokenizer)


def assert_same_rows_and_loss(trainer, resolved):
    expected = [{"input_ids": row["input_ids"], "labels": [-100, *row["labels"][1:]]} for row in trainer.train_dataset]
    assert stored_rows(resolved) == expected

    batch = training_samples(resolved)
    _, each_row_once = np.unique(batch.tags["index"], return_index=True)
    batch = batch.take(each_row_once)
    logits = trainer.model(torch.tensor(batch.inputs["input_ids"])).logits
    losses = cross_entropy(logits.transpose(1, 2), torch.tensor(batch.inputs["shift_labels"]), reduction="none")
    expected_loss = trainer.model(**trainer.data_collator(list(trainer.train_dataset))).loss
    assert losses[batch.masks["foundation"]].mean().item() == pytest.approx(expected_loss.item(), abs=1e-5)


@pytest.mark.parametrize("kind", ROWS)
def test_each_kind_of_row_with_a_real_tokenizer(tmp_path, smollm_tokenizer, kind):
    name, tokenizer = smollm_tokenizer
    # This template has no generation marks. trl replaces it with a copy that has.
    settings = {"assistant_only_loss": kind == "messages", "completion_only_loss": True}
    trainer = sft_trainer(tmp_path, tokenizer, ROWS[kind], **settings)
    assert_same_rows_and_loss(trainer, prepare_rows(tmp_path, ROWS[kind], tokenizer=name))


@pytest.mark.parametrize(
    ("kind", "train_on", "max_length"),
    [
        ("text", "auto", 4),
        ("strings", "auto", 5),
        ("strings", "all", None),
        ("chat completion", "auto", None),
        ("messages", "all", 9),
    ],
)
def test_a_start_token_and_truncation(tmp_path, small_tokenizer, kind, train_on, max_length):
    name, tokenizer = small_tokenizer
    trainer = sft_trainer(
        tmp_path, tokenizer, ROWS[kind], completion_only_loss=train_on == "auto", max_length=max_length
    )
    resolved = prepare_rows(tmp_path, ROWS[kind], tokenizer=name, train_on=train_on, max_length=max_length)
    assert_same_rows_and_loss(trainer, resolved)


def test_rows_that_trl_packed(tmp_path):
    from datasets import Dataset
    from trl import pack_dataset
    from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

    sequences = [{"input_ids": list(range(3, 3 + length))} for length in (5, 3, 2, 4, 2)]
    rows = list(pack_dataset(Dataset.from_list(sequences), seq_length=8))
    collated = DataCollatorForLanguageModeling(pad_token_id=0)(rows)
    stored = stored_rows(prepare_rows(tmp_path, rows))
    for name in ("input_ids", "labels", "position_ids"):
        assert [row[name] for row in stored] == collated[name].tolist()
