"""Tiny Hugging Face models in folders, and the ways in which users build and wrap them."""

import copy
import json
from unittest import mock

import tokenizers
import torch
import transformers
from torch import nn

from raytrain_app.core.contract import Samples
from raytrain_app.data.plan import DataShard
from raytrain_app.engine.model import build_model
from raytrain_app.job.resolver import resolve
from tests.released import support as released
from tests.support.jobs import table_job

WORDS = ["<pad>", "<s>", "</s>", "<end>", "user", "assistant", *(f"w{number}" for number in range(58))]
TEMPLATE = (
    "{% for message in messages %}{{ message.role }} {{ message.content }} <end> {% endfor %}"
    "{% if add_generation_prompt %}assistant{% endif %}"
)
SHAPE = {
    "vocab_size": len(WORDS),
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "max_position_embeddings": 32,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
NO_DROPOUT = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
ROUTER_LOSS = {"output_router_logits": True, "router_aux_loss_coef": 1.0}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}


def save_tokenizer(folder, words=WORDS):
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: id for id, word in enumerate(words)}, "<pad>"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="</s>", chat_template=TEMPLATE)
    tokenizer.add_tokens(["<end>"])
    tokenizer.save_pretrained(folder)
    return str(folder)


def save_model(folder, kind="llama", has_tokenizer=True, **settings):
    """Writes a model with random weights, and returns its folder as a string."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SHAPE | settings)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    if has_tokenizer:
        save_tokenizer(folder)
    return str(folder)


def text_job(folder, task, rows=({"text": "w1 w2 w3"},), overrides=None):
    path = folder / "rows.jsonl"
    path.write_text("\n".join(map(json.dumps, rows)))
    defaults = {"task": {"use": "causal_lm"} | task, "data.validation": 0, "train.batch_size": len(rows)}
    return table_job(path, defaults | (overrides or {}))


def factory(function, folder, **arguments):
    """Returns the task keys that name one of the factories below."""
    return {"model": f"{__name__}:{function.__name__}", "model_args": {"folder": str(folder), **arguments}}


def first_step(job):
    """Returns a job's task, its model in evaluation mode, and its first batch."""
    resolved = resolve(job)
    task = resolved.build_task()
    model = build_model(task, resolved.config, torch.device("cpu")).model.eval()
    return task, model, next(iter(resolved.training_batches(DataShard(), 0)))


def mean_loss(task, model, batch, validating=False):
    samples = Samples(batch, torch.device("cpu"), validating)
    return task.losses(model, samples)["foundation"][samples.masks["foundation"]].mean()


def model_warnings(job):
    task, model, batch = first_step(job)
    with torch.no_grad():
        notes = task.model_notes(model, Samples(batch, torch.device("cpu")))
    return [note.text for note in notes if not note.is_correction]


def plain(folder, **arguments):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **arguments)


def lora(folder, **arguments):
    import peft

    config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, target_modules="all-linear")
    return peft.get_peft_model(plain(folder, **arguments), config)


def prompt_tuned(folder, **arguments):
    import peft

    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    return peft.get_peft_model(plain(folder, **arguments), config)


class Wrapper(nn.Module):
    """Returns bare logits, and takes nothing but the ids."""

    def __init__(self, folder, **arguments):
        super().__init__()
        self.inner = plain(folder, **arguments)

    def forward(self, input_ids):
        return self.inner(input_ids).logits


def subclassed(folder):
    class Subclass(transformers.LlamaForCausalLM):
        pass

    return Subclass.from_pretrained(folder)


def compiled(folder, **arguments):
    return torch.compile(Wrapper(folder, **arguments), backend="eager")


def copied(folder):
    return copy.deepcopy(plain(folder))


def from_config(folder):
    return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder))


def unnamed(vocab_size, **settings):
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SHAPE | settings | {"vocab_size": vocab_size}))


def train_here(job, on_warning=lambda text: None):
    """Trains or resumes a run in this process, which has already imported transformers. Returns the run's folder."""
    with mock.patch.object(released, "on_ranks", lambda world_size, train: [train(0)]):
        return released.train_without_ray(job.model_dump(), {"run.name": "run"}, on_warning=on_warning)
