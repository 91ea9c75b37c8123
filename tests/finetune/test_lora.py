"""`finetune.lora` against `peft.get_peft_model`, and the mistakes that peft lets through."""

import copy
from functools import partial

import peft
import pytest
import torch
import transformers
from torch import nn

from raytrain_app.errors import JobError
from raytrain_app.job.resolver import resolve
from tests.finetune.support import Encoder, assert_same_trained, build, trained, warnings_in
from tests.support import datasets, pretrained, toys
from tests.support.jobs import table_job
from tests.support.probing import FunctionTask, make_batch, train

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
ALL = {"target_modules": "all-linear"}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    settings = {"llama": {"tie_word_embeddings": True}, "gpt2": pretrained.NO_DROPOUT, "mixtral": pretrained.EXPERTS}
    return {kind: pretrained.save_model(root / kind, kind, **values) for kind, values in settings.items()}


def classifier(folder):
    return transformers.AutoModelForSequenceClassification.from_pretrained(folder)


def with_peft(factory, options):
    torch.manual_seed(0)
    return peft.get_peft_model(factory(), peft.LoraConfig(**copy.deepcopy(options))).get_base_model()


def token_loss(model, samples):
    input_ids = (samples["x"].abs() * 10).long()
    return model(input_ids, use_cache=False).logits.flatten(1)[:, -2:].sub(1).square().mean(dim=1)


def plain_steps(model, loss_fn):
    optimizer = torch.optim.SGD(trained(model).values(), 0.1)
    for step in range(3):
        optimizer.zero_grad()
        inputs = {name: torch.tensor(values) for name, values in make_batch(step).inputs.items()}
        loss_fn(model.train(), inputs).mean().backward()
        optimizer.step()
    return model


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {"task_type": "CAUSAL_LM"}),
        ("llama", {"target_modules": r".*\.0\..*(q|up)_proj", "use_dora": True, "use_rslora": True}),
        ("llama", {"target_modules": ["v_proj"], "modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        ("llama", {"target_modules": ["v_proj"], "trainable_token_indices": [1, 2], "init_lora_weights": "pissa"}),
        ("gpt2", ALL | {"bias": "all"}),
        ("mixtral", {"target_modules": ["q_proj", "w1", "w2", "w3"]}),
    ],
)
def test_options_train_as_under_get_peft_model(folders, kind, options):
    factory = partial(pretrained.plain, folders[kind])
    run = train(FunctionTask(factory, token_loss), finetune={"lora": options})
    assert_same_trained(run.model, plain_steps(with_peft(factory, options), token_loss))
    assert not run.warnings


@pytest.mark.parametrize("options", [{"task_type": "SEQ_CLS"} | ALL, {"modules_to_save": ["score"]}])
def test_a_new_head_can_train(folders, options):
    factory = partial(classifier, folders["llama"])
    built = build(factory, finetune={"lora": options})
    assert "score.modules_to_save.default.weight" in trained(built.model)
    assert_same_trained(built.model, with_peft(factory, options), tolerance=0)
    assert not built.notes


@pytest.mark.parametrize("options", [{}, ALL])
def test_a_new_head_that_stays_random_is_warned_of(folders, options):
    (warning,) = warnings_in(build(partial(classifier, folders["llama"]), finetune={"lora": options}))
    assert "freezes score" in warning
    assert "modules_to_save, as in [score]" in warning


def test_adapted_attention_has_the_output_of_pefts_and_the_true_gradient():
    options = {"target_modules": ["self_attn"], "init_lora_weights": False}
    model = build(Encoder, finetune={"lora": options}).model.double()
    reference = with_peft(Encoder, options).double()
    x = torch.randn(3, 4, dtype=torch.float64)
    torch.testing.assert_close(model(x), reference(x))

    model(x).sum().backward()
    for name, parameter in trained(model).items():
        before = reference(x).sum()
        reference.get_parameter(name).data.add_(parameter.grad, alpha=1e-7)
        slope = (reference(x).sum() - before) / 1e-7
        assert slope.item() == pytest.approx(parameter.grad.square().sum().item(), rel=1e-3)


def test_adapted_attention_never_moves_the_base():
    options = {"target_modules": ["self_attn", "linear1"]}
    run = train(FunctionTask(Encoder), finetune={"lora": options})
    initial = with_peft(Encoder, options).state_dict()
    for name, parameter in run.model.named_parameters():
        assert parameter.requires_grad != torch.equal(parameter, initial[name])
    assert not run.warnings


def test_the_fused_path_of_a_transformer_layer_does_not_skip_the_adapters():
    model = build(Encoder, finetune={"lora": {"target_modules": ["linear1"], "init_lora_weights": False}}).model
    x = torch.randn(3, 4)
    expected = model(x)
    with torch.no_grad():
        torch.testing.assert_close(model.eval()(x), expected)


def test_an_adapter_whose_layer_is_never_called_is_named():
    warnings = "\n".join(train(FunctionTask(Encoder), finetune={"lora": ALL}).warnings)
    assert "list self_attn itself in target_modules" in warnings
    assert "never calls their layers: encoder.layers.0.self_attn.out_proj.lora_A" in warnings


def test_freeze_reaches_the_adapters_and_the_parts_beside_the_lora_target():
    def factory():
        model = Encoder()
        model.lora_target = "encoder"
        return model

    lora = {"target_modules": ["linear1"]}
    built = build(factory, finetune={"lora": lora, "freeze": ["embed.*", "*.lora_A.*"]})
    assert list(trained(built.model)) == ["encoder.layers.0.linear1.lora_B.default.weight", "head.weight", "head.bias"]
    assert not built.notes
    built = build(factory, finetune={"lora": lora, "freeze": ["encoder.*"]})
    assert "encoder.layers.0.linear1.lora_A.default.weight" in trained(built.model)
    assert "'encoder.*' has no effect" in warnings_in(built)[0]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"rank": 4}, "rank is not an option.*Did you mean r?"),
        ({"target_module": ["first"]}, "Did you mean target_modules"),
        ({}, "no default for this model.*first, second"),
        ({"target_modules": ["first", "secnod"]}, "ends in 'secnod'. Did you mean second"),
        ({"target_modules": ["secnod"]}, "ends in 'secnod'"),
        ({"target_modules": "first,second"}, "regular expression"),
        ({"target_modules": "*"}, "regular expression"),
        ({"target_modules": ["drop"]}, "Dropout is not supported"),
        (ALL | {"modules_to_save": ["secnod"]}, "modules_to_save: no module"),
        (ALL | {"modules_to_save": "second"}, "a list of names"),
        (ALL | {"r": 0}, "above 0"),
        (ALL | {"use_dora": "no"}, "true or false"),
        (ALL | {"bias": "some"}, "none or all or lora_only"),
        (ALL | {"task_type": "CHAT"}, "Invalid task type"),
        (ALL | {"init_lora_weights": "gausian"}, "gausian"),
        (ALL | {"init_lora_weights": "eva"}, "pass over the data"),
        (ALL | {"inference_mode": True}, "would freeze the adapters"),
    ],
)
def test_mistakes_are_refused_when_the_job_is_resolved(tmp_path, options, words):
    with pytest.raises(JobError, match=f"finetune.lora.*{words}"):
        resolve(table_job(datasets.table(tmp_path / "t.parquet"), {"finetune.lora": options}))


@pytest.mark.parametrize("index", [2, -1])
def test_a_layer_that_the_model_lacks_is_refused(folders, index):
    with pytest.raises(JobError, match=f"no layer with the index {index} has"):
        build(partial(pretrained.plain, folders["llama"]), finetune={"lora": {"layers_to_transform": [1, index]}})


def test_a_named_model_is_checked_without_its_weights(tmp_path):
    folder = pretrained.save_model(tmp_path / "model")
    (tmp_path / "model" / "model.safetensors").unlink()
    overrides = {"finetune.lora.target_modules": ["q_proj", "v_porj"]}
    with pytest.raises(JobError, match="Did you mean v_proj"):
        resolve(pretrained.text_job(tmp_path, {"model": folder}, overrides=overrides))


def test_adapters_that_cannot_stay_tied_and_a_second_set_of_adapters_are_refused(folders):
    options = {"target_modules": ["embed_tokens", "lm_head"], "ensure_weight_tying": True}
    with pytest.raises(JobError, match="ensure_weight_tying"):
        build(partial(pretrained.plain, folders["llama"]), finetune={"lora": options})
    with pytest.raises(JobError, match="already has peft adapters"):
        build(partial(pretrained.lora, folders["llama"]), finetune={"lora": {}})


@pytest.mark.parametrize(
    "options",
    [
        {"init_lora_weights": "olora", "use_dora": True},
        {"init_lora_weights": "pissa_niter_2", "trainable_token_indices": [1]},
        {"init_lora_weights": "orthogonal", "layers_to_transform": [1], "rank_pattern": {"q_proj": 2}},
        {"init_lora_weights": "mica", "r": 2},
    ],
)
def test_options_that_need_the_weights_are_not_refused_for_lack_of_them(tmp_path, folders, options):
    job = pretrained.text_job(tmp_path, {"model": folders["llama"]}, overrides={"finetune.lora": options})
    _, model, _ = pretrained.first_step(job)
    assert_same_trained(model, with_peft(partial(pretrained.plain, folders["llama"]), options), tolerance=0)


def test_a_pretrained_model_runs_with_its_dropout_and_keeps_its_statistics():
    def factory():
        return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.1), nn.Linear(8, 5)).eval()

    model = train(FunctionTask(factory), finetune={"lora": ALL | {"lora_dropout": 0.1}}).model
    assert [module.training for module in model.modules() if isinstance(module, nn.Dropout)] == [True] * 3
    assert model[1].num_batches_tracked == 0


def test_a_stored_adapter_configuration_is_accepted_whole():
    options = peft.LoraConfig(target_modules="first").to_dict()
    assert len(trained(build(toys.TableNet, finetune={"lora": options}).model)) == 2


class NewHead(nn.Module):
    def __init__(self, folder):
        super().__init__()
        self.backbone = transformers.AutoModel.from_pretrained(folder)
        self.head = nn.Linear(16, 2)


@pytest.mark.parametrize(
    ("finetune", "lr"), [({"lora": ALL}, 2e-4), ({"freeze": ["backbone.*"]}, 1e-3), ({"freeze": ["*.0.*"]}, 5e-5)]
)
def test_the_default_rate_follows_what_trains(tmp_path, folders, finetune, lr):
    overrides = {"task.model": f"{__name__}:NewHead", "task.model_args.folder": folders["llama"], "finetune": finetune}
    assert resolve(table_job(datasets.table(tmp_path / "t.parquet"), overrides)).config.optim.lr == lr


def test_adapters_on_a_random_default_model_and_an_idle_dtype_are_warned_of(tmp_path):
    path = datasets.table(tmp_path / "t.parquet")
    (warning,) = resolve(table_job(path, {"task.model": None, "finetune.lora": ALL})).warnings
    assert "frozen weights are random" in warning
    (warning,) = resolve(table_job(path, {"finetune.frozen_dtype": "bf16"})).warnings
    assert "frozen_dtype has no effect" in warning
