"""Each kind of row, from its file to the loss, against ids and labels that are built by hand."""

import pytest
import torch
import transformers
from huggingface_hub import try_to_load_from_cache
from safetensors.torch import load_file

from raytrain_app.config.schema import replace_keys
from raytrain_app.data.plan import DataShard
from raytrain_app.job.resolver import resolve
from tests.support import language, toys
from tests.support.jobs import SGD, lines, run_engine
from tests.support.language import IGNORE_INDEX, WORDS, conversation, write_rows
from tests.support.pretrained import first_step, mean_loss, text_job

pytestmark = pytest.mark.slow

GPT2 = "distilbert/distilgpt2"
END = "<|endoftext|>"
TEMPLATE = (
    "{% for message in messages %}{{ message.role }}:\n{{ message.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:\n{% endif %}"
)
PAIRS = [("What is 2 + 2?", " Four."), ("A café in Zürich:", " Odeon, by the lake")]
CHAT = conversation("Hello", "Hi", "Who?", "Me")
# The pieces of text that `TEMPLATE` makes of `CHAT`. The second and the fourth are the answers.
CHAT_PIECES = [f"user:\nHello{END}assistant:\n", f"Hi{END}", f"user:\nWho?{END}assistant:\n", f"Me{END}"]


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    """The real model, and the folder of its tokenizer with a chat template."""
    if not isinstance(try_to_load_from_cache(GPT2, "model.safetensors"), str):
        pytest.skip(f"{GPT2} is not downloaded: run `make models`")
    folder = tmp_path_factory.mktemp("tokenizer")
    tokenizer = transformers.AutoTokenizer.from_pretrained(GPT2, chat_template=TEMPLATE, pad_token=END)
    tokenizer.save_pretrained(folder)
    return transformers.AutoModelForCausalLM.from_pretrained(GPT2), tokenizer, str(folder)


def labelled(tokenizer, pieces, trained_pieces):
    input_ids = []
    labels = []
    for position, piece in enumerate(pieces):
        ids = tokenizer.encode(piece)
        input_ids += ids
        labels += ids if position in trained_pieces else [IGNORE_INDEX] * len(ids)
    return {"input_ids": input_ids, "labels": labels}


def rows_and_sequences(kind, tokenizer):
    """Returns the rows that a job reads, and the labelled sequences that they stand for."""
    texts = [question + answer for question, answer in PAIRS]
    whole = [labelled(tokenizer, [text + END], {0}) for text in texts]
    answers = [labelled(tokenizer, [question, answer + END], {1}) for question, answer in PAIRS]
    if kind in ("left", "right"):
        padded = [tokenizer(text + END, padding="max_length", max_length=20, padding_side=kind) for text in texts]
        return list(map(dict, padded)), whole
    if kind in ("completion_mask", "assistant_masks"):
        masks = [[int(label != IGNORE_INDEX) for label in each["labels"]] for each in answers]
        return [
            {"input_ids": each["input_ids"], kind: mask} for each, mask in zip(answers, masks, strict=True)
        ], answers
    first, second = (each["input_ids"] for each in whole)
    return {
        "text": ([{"text": text} for text in texts], whole),
        "strings": ([{"prompt": question, "completion": answer} for question, answer in PAIRS], answers),
        "chat completion": ([{"prompt": CHAT[:3], "completion": CHAT[3:]}], [labelled(tokenizer, CHAT_PIECES, {3})]),
        "messages": ([{"messages": CHAT}], [labelled(tokenizer, CHAT_PIECES, {1, 3})]),
        "all": ([{"messages": CHAT}], [labelled(tokenizer, CHAT_PIECES, range(4))]),
        "packed": ([{"input_ids": first + second, "position_ids": [*range(len(first)), *range(len(second))]}], whole),
    }[kind]


@pytest.mark.parametrize(
    "kind",
    [
        "text",
        "left",
        "right",
        "completion_mask",
        "assistant_masks",
        "strings",
        "chat completion",
        "messages",
        "all",
        "packed",
    ],
)
@torch.no_grad()
def test_the_loss_on_a_real_model_is_that_of_transformers(tmp_path, gpt2, kind):
    model, tokenizer, folder = gpt2
    rows, sequences = rows_and_sequences(kind, tokenizer)
    task_keys = {"tokenizer": folder, "train_on": "all" if kind == "all" else "auto"}
    resolved = resolve(text_job(tmp_path, task_keys, rows))
    assert resolved.warnings == []
    batch = next(iter(resolved.training_batches(DataShard(), 0)))
    expected = model(**transformers.DataCollatorForSeq2Seq(tokenizer)(sequences)).loss.item()
    assert mean_loss(resolved.build_task(), model, batch).item() == pytest.approx(expected, abs=1e-5)


@pytest.mark.timeout(300)
def test_chat_packed_and_empty_rows_under_faults_a_resume_and_another_worker_count(tmp_path):
    language.save_tokenizer(tmp_path / "tokenizer")
    # Each row stands for these labelled sequences.
    rows = [{"input_ids": [2, 2], "attention_mask": [0, 0]}]
    sequences = [[]]
    for word in "abc":
        rows.append({"messages": conversation("h", f"{word} g")})
        ids = [WORDS.index(token) for token in f"<s> user: h </s> assistant: {word} g </s>".split()]
        sequences.append([{"input_ids": ids, "labels": [IGNORE_INDEX] * 5 + ids[5:]}])
        rows.append({"input_ids": ids, "position_ids": [0, 1, 2, 0, 1, 2, 3, 4]})
        sequences.append([{"input_ids": ids[:3]}, {"input_ids": ids[3:]}])
    faults = [{"kind": "oom", "step": 1, "above": 1}, {"kind": "nonfinite_loss", "step": 2, "samples": 1}]
    overrides = SGD | {"train.steps": 2, "train.batch_size": len(rows), "train.ema_decay": None, "guard.faults": faults}
    job = language.text_job(write_rows(tmp_path / "rows.jsonl", rows), overrides, tokenizer=str(tmp_path / "tokenizer"))
    run = tmp_path / "run"
    run_engine(job, run, world_size=2)
    job = replace_keys(job, {"train.steps": 3, "guard.faults": []})
    run_engine(job, run, world_size=3)

    incidents = lines(run / "incidents.jsonl")
    assert "oom" in [each["kind"] for each in incidents]
    ((dropped,),) = [each["samples"] for each in incidents if each["action"] == "dropped"]
    _, model, _ = first_step(job)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in (1, 2, 3):
        kept = [each for index, each in enumerate(sequences) if step != 2 or index != dropped["index"]]
        losses = [loss for row in kept for sequence in row for loss in language.token_losses(model, sequence)]
        optimizer.zero_grad()
        torch.stack(losses).mean().backward()
        optimizer.step()
    toys.assert_close(load_file(run / "final/model.safetensors"), model.state_dict())
