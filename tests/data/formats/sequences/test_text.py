"""Rows of text and conversations: how each way of storing them is read, and what is refused or named."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from raytrain_app.errors import JobError
from raytrain_app.job.resolver import resolve
from raytrain_app.utils.tokenizer import Tokenizer
from tests.support.language import (
    CHAT_TEMPLATE,
    WORDS,
    conversation,
    prepare_rows,
    save_tokenizer,
    stored_rows,
    text_job,
    write_rows,
)

# The first of these tests to run imports transformers.
pytestmark = pytest.mark.slow

CHAT = conversation("a", "b c", "d", "e")
# The words in brackets are trained on.
MARKED_CHAT = "<s> user: a </s> assistant: [b] [c] [</s>] user: d </s> assistant: [e] [</s>]"
SHAREGPT = [{"from": {"user": "human"}.get(turn["role"], "gpt"), "value": turn["content"]} for turn in CHAT]
PARTS = [turn | {"content": [{"type": "text", "text": text} for text in turn["content"]]} for turn in CHAT]
CALL = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "f", "arguments": {"g": 1}}}]}
TOOL_TEMPLATE = (
    "<s>{% for tool in tools or [] %} {{ tool.name }} {{ tool.parameters | join(' ') }}{% endfor %}"
    "{% for message in messages %} {{ message.role }}: {{ '' + message.content }}"
    "{% if 'tool_calls' in message %}{% for call in message.tool_calls %}"
    " {{ call.function.name }} {{ call.function.arguments | join(' ') }}{% endfor %}{% endif %} </s>{% endfor %}"
)


def marked_words(resolved):
    texts = []
    for row in stored_rows(resolved):
        pairs = zip(row["input_ids"], row["labels"], strict=True)
        texts.append(" ".join(WORDS[token] if label == -100 else f"[{WORDS[label]}]" for token, label in pairs))
    return texts


def prepare(folder, rows, template=CHAT_TEMPLATE, **task):
    save_tokenizer(folder / "tokenizer", chat_template=template)
    return prepare_rows(folder, rows, tokenizer=str(folder / "tokenizer"), **task)


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"text": "a b", "id": 1, "label": 0}, "<s> [a] [b] [</s>]"),
        ({"text": "<s> a b </s>"}, "<s> [a] [b] [</s>]"),
        ({"prompt": "<s> a", "completion": " b"}, "<s> a [b] [</s>]"),
        ({"messages": CHAT, "tools": [], "chat_template_kwargs": None}, MARKED_CHAT),
        ({"text": CHAT}, MARKED_CHAT),
        ({"messages": json.dumps(CHAT)}, MARKED_CHAT),
        ({"conversations": SHAREGPT}, MARKED_CHAT),
        ({"messages": PARTS}, MARKED_CHAT),
        ({"prompt": CHAT[:1], "completion": CHAT[1:]}, MARKED_CHAT),
        ({"prompt": CHAT[:3], "completion": CHAT[3:]}, MARKED_CHAT.replace("[b] [c] [</s>]", "b c </s>")),
    ],
)
def test_each_shape_is_read_without_a_warning(tmp_path, row, expected):
    resolved = prepare(tmp_path, [row])
    assert marked_words(resolved) == [expected]
    assert resolved.warnings == []
    # The release doubled the start token here. It read the first row alike, and refused all the others.
    assert any(note.is_correction for note in resolved.notes) == (row == {"text": "<s> a b </s>"})


def test_train_on_all_counts_the_questions(tmp_path):
    rows = [{"messages": CHAT[:2]}, {"prompt": "a", "completion": " b"}]
    expected = ["<s> [user:] [a] [</s>] [assistant:] [b] [c] [</s>]", "<s> [a] [b] [</s>]"]
    assert marked_words(prepare(tmp_path, rows, train_on="all")) == expected


def test_a_tokenizer_that_adds_the_end_token_itself_adds_only_one(tmp_path):
    save_tokenizer(tmp_path / "tokenizer", adds="<s> $A </s>")
    rows = [{"text": "a"}, {"text": "a </s>"}, {"prompt": "a", "completion": " b"}]
    resolved = prepare_rows(tmp_path, rows, tokenizer=str(tmp_path / "tokenizer"))
    assert marked_words(resolved) == ["<s> [a] [</s>]", "<s> [a] [</s>]", "<s> a [b] [</s>]"]


def test_the_byte_tokenizer_reads_a_prompt_and_a_completion_from_npz(tmp_path):
    np.savez(tmp_path / "t.npz", prompt=["é"], completion=["b"])
    expected = {"input_ids": [195, 169, 98, 256], "labels": [-100, -100, 98, 256]}
    assert stored_rows(resolve(text_job(tmp_path / "t.npz"))) == [expected]


TURNS = "<s>{% for message in messages %}"
END = "{% endfor %}"


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        # There are no headers and no generation prompt.
        (TURNS + " {{ message.content }} </s>" + END, "<s> a </s> [b] [c] [</s>] d </s> [e] [</s>]"),
        # There are headers, but no generation prompt.
        (TURNS + " {{ message.role }}: {{ message.content }} </s>" + END, MARKED_CHAT),
        # The generation prompt is always written.
        (TURNS + " {{ message.role }}: {{ message.content }} </s>" + END + " assistant:", MARKED_CHAT + " assistant:"),
        # Only the last turn keeps its reasoning.
        (
            CHAT_TEMPLATE.replace(
                "{{ message.content", "{{ 'h ' if loop.last and loop.index is even }}{{ message.content"
            ),
            MARKED_CHAT.replace("[e]", "[h] [e]"),
        ),
        # The template's own marks win.
        (
            TURNS + " {% if loop.last %}{% generation %}{{ message.content }} </s>{% endgeneration %}"
            "{% else %}{{ message.content }}{% endif %}" + END,
            "<s> a b c d [e] [</s>]",
        ),
    ],
)
def test_the_answers_are_found_in_each_kind_of_template(tmp_path, template, expected):
    resolved = prepare(tmp_path, [{"messages": CHAT}], template)
    assert marked_words(resolved) == [expected]
    assert resolved.warnings == []


@pytest.mark.parametrize(
    ("closing", "expected"),
    [("", "<s> a [b] [c] d [e] [</s>]"), (" h", "<s> a h [b] [c] [h] d h [e] [h] [</s>]")],
)
def test_a_template_whose_only_end_token_ends_the_conversation(tmp_path, closing, expected):
    template = TURNS + " {{ message.content }}" + closing + END + " </s>"
    assert marked_words(prepare(tmp_path, [{"messages": CHAT}], template)) == [expected]


def test_a_prompt_that_only_repeats_the_first_question_is_not_named(tmp_path):
    assert prepare(tmp_path, [{"prompt": "a", "messages": CHAT}]).warnings == []


def test_a_row_that_the_tokenizer_returned_as_a_batch_of_one(tmp_path):
    tokenizer = save_tokenizer(tmp_path / "tokenizer")
    encoding = tokenizer("a b", padding="max_length", max_length=5, return_tensors="np")
    assert marked_words(prepare(tmp_path, [{name: ids.tolist() for name, ids in encoding.items()}])) == ["<s> [a] [b]"]


def tool_rows():
    other_call = {
        "role": "assistant",
        "content": "a",
        "tool_calls": [{"function": {"name": "e", "arguments": {"h": 1}}}],
    }
    return [
        {
            "messages": [CHAT[0], CALL, {"role": "tool", "content": "b"}],
            "tools": [{"name": "f", "parameters": {"g": 1}}],
        },
        {"messages": [CHAT[0], other_call], "tools": [{"name": "e", "parameters": {"h": 1}}]},
    ]


def tool_dataset():
    import datasets

    return datasets.Dataset(pa.Table.from_pylist(tool_rows()))


@pytest.mark.parametrize("storage", ["jsonl", "parquet", "parquet with JSON", "datasets"])
def test_the_template_does_not_see_the_nulls_that_arrow_fills_in(tmp_path, storage):
    save_tokenizer(tmp_path / "tokenizer", chat_template=TOOL_TEMPLATE)
    path = tmp_path / "t.parquet"
    overrides = {}
    if storage == "jsonl":
        path = write_rows(tmp_path / "t.jsonl", tool_rows())
    elif storage == "parquet":
        pq.write_table(pa.Table.from_pylist(tool_rows()), path)
    elif storage == "datasets":
        overrides = {"data.sources": [{"path": f"{__name__}:tool_dataset"}]}
    else:
        columns = {name: [json.dumps(row[name]) for row in tool_rows()] for name in ("messages", "tools")}
        pq.write_table(pa.table({name: pa.array(texts, pa.json_()) for name, texts in columns.items()}), path)
    resolved = resolve(text_job(path, overrides, tokenizer=str(tmp_path / "tokenizer")))
    assert marked_words(resolved) == [
        "<s> f g user: a </s> assistant: [f] [g] [</s>] tool: b </s>",
        "<s> e h user: a </s> assistant: [a] [e] [h] [</s>]",
    ]
    assert len(resolved.warnings) == (storage in ("parquet", "datasets"))


@pytest.mark.parametrize(
    ("row", "template", "warning"),
    [
        ({"messages": CHAT, "text": "a"}, CHAT_TEMPLATE, "The column text is not read"),
        ({"messages": CHAT, "text": "a"}, None, "The column messages is not read"),
        ({"messages": CHAT, "prompt": "h"}, CHAT_TEMPLATE, "The column prompt is not read"),
        ({"text": "a", "question": "a", "answer": "b"}, None, "not read: answer, question"),
        ({"text": json.dumps(CHAT)}, CHAT_TEMPLATE, "conversation as JSON"),
        ({"prompt": "a b", "completion": "c"}, None, "prompt alone gives other tokens"),
        ({"input_ids": [1, 7, 2, 2]}, None, "run of the token 2"),
        ({"input_ids": [1, 1, 7, 2]}, None, "start token 1 twice"),
        ({"messages": CHAT, "tools": [{"name": "f"}]}, CHAT_TEMPLATE, "leaves out the column tools"),
        ({"messages": [CHAT[0], CALL]}, CHAT_TEMPLATE, "leaves out tool calls"),
        ({"messages": CHAT, "chat_template_kwargs": {"think": 1}}, CHAT_TEMPLATE, "leaves out think of"),
        ({"messages": [{"role": "bot", "content": "a"}, *CHAT]}, CHAT_TEMPLATE, "role 'bot' is not known"),
        ({"messages": [CHAT[0], CHAT[1] | {"weight": 0}]}, CHAT_TEMPLATE, "key weight of a message"),
        ({"messages": CHAT}, CHAT_TEMPLATE.replace(" </s>", ""), "may not learn to stop"),
        ({"messages": CHAT}, "{{ strftime_now('%Y') }} " + CHAT_TEMPLATE, "reads the clock"),
        (
            {"messages": [{"role": "system", "content": "h"}, *CHAT]},
            CHAT_TEMPLATE.replace("in messages", "in messages if message.role != 'system'"),
            "leaves out messages of the role 'system'",
        ),
    ],
)
def test_what_is_not_used_is_named(tmp_path, row, template, warning):
    (only_warning,) = prepare(tmp_path, [row], template).warnings
    assert warning in only_warning


@pytest.mark.parametrize(
    ("row", "template", "message"),
    [
        ({"messages": CHAT}, None, "need a chat template.*task.tokenizer"),
        ({"messages": CHAT}, "{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ({"messages": CHAT}, "{{ messages[-1].content }} </s>", "cannot be told from the rest.*task.train_on"),
        ({"messages": CHAT[:1]}, CHAT_TEMPLATE, "no token to train on.*task.train_on"),
        ({"messages": []}, CHAT_TEMPLATE, "one or more messages"),
        ({"messages": "[{"}, CHAT_TEMPLATE, "not valid JSON"),
        ({"messages": [{"content": "a"}]}, CHAT_TEMPLATE, "has no role"),
        ({"messages": conversation("a", None)}, CHAT_TEMPLATE, "has no content"),
        ({"messages": conversation([{"type": "image"}], "a")}, CHAT_TEMPLATE, "only text can be read"),
        ({"prompt": "a", "completion": CHAT[1:2]}, CHAT_TEMPLATE, "must be a string, as prompt is"),
        ({"prompt": CHAT[:1], "completion": "a"}, CHAT_TEMPLATE, "must be a list of messages, as prompt is"),
        ({"prompt": "a", "completion": None}, None, "only one of prompt and completion"),
        ({"text": ["a", "b"]}, None, "a string or a list of messages"),
        ({"text": "\ud800"}, None, "surrogate"),
    ],
)
def test_an_unusable_row_is_refused(tmp_path, row, template, message):
    with pytest.raises(JobError, match=message):
        prepare(tmp_path, [row], template)


def test_the_byte_tokenizer_refuses_conversations(tmp_path):
    with pytest.raises(JobError, match="the tokenizer bytes has none"):
        prepare_rows(tmp_path, [{"messages": CHAT}])


def test_encode_chat_gives_the_ids_of_apply_chat_template(tmp_path):
    reference = save_tokenizer(tmp_path)
    expected = reference.apply_chat_template(CHAT[:3], add_generation_prompt=True)["input_ids"]
    assert Tokenizer(str(tmp_path)).encode_chat(PARTS[:3], add_generation_prompt=True) == expected
