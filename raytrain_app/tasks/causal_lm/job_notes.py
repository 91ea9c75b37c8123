"""Chooses the tokenizer, and finds the settings that do not fit the model or have no effect on it."""

from collections.abc import Iterator

from raytrain_app.core.contract import SettingDefaults
from raytrain_app.core.notes import Note
from raytrain_app.core.spec import DataSpec
from raytrain_app.errors import JobError
from raytrain_app.integrations import causal_models, tokenizer_files
from raytrain_app.tasks.causal_lm.settings import CausalSettings
from raytrain_app.utils.tokenizer import BYTE_TOKENIZER

_HARMLESS_DTYPES = (None, "auto", "float32", "float")


def choose_tokenizer(settings: CausalSettings) -> SettingDefaults:
    """Gives a job without `task.tokenizer` its model's own, where `tokenizer_name` would not find that by itself."""
    profile = settings.model_profile
    own = profile.tokenizer
    if own is None or own == settings.hub_model:
        return SettingDefaults()
    if settings.tokenizer is None:
        # Weights that began as random numbers know only the tokens that they have been trained on.
        return SettingDefaults({"tokenizer": own}, new_runs_only=not profile.is_pretrained)
    # A run that began with bytes by default may go on with them by name.
    return SettingDefaults({"tokenizer": BYTE_TOKENIZER} if settings.tokenizer == BYTE_TOKENIZER else {})


def job_notes(settings: CausalSettings, data: DataSpec) -> list[Note]:
    if settings.model_profile.config is None:
        return []
    texts = [*_tokenizer_doubts(settings), *_limit_doubts(settings, data), *_argument_doubts(settings)]
    return [Note(text) for text in texts]


def _tokenizer_doubts(settings: CausalSettings) -> Iterator[str]:
    profile = settings.model_profile
    name = settings.tokenizer
    if name is None or name == profile.tokenizer:
        return
    own = profile.tokenizer if profile.is_pretrained else None
    if name == BYTE_TOKENIZER:
        if own:
            yield f"task.tokenizer is bytes, but the model was pretrained with {own}. Remove that key to use its own."
        return

    try:
        ids = tokenizer_files.vocabulary(name)
    except JobError as error:
        # Rows of text would already have failed, so only `predict` can miss this tokenizer.
        yield str(error)
        return
    id_count = max(ids.values()) + 1
    try:
        own_ids = tokenizer_files.vocabulary(own) if own else {}
    except JobError:
        # The job may name another tokenizer because the model's own cannot be loaded.
        own_ids = {}
    # A tokenizer may add tokens or rename reserved ones, and still fit.
    moved_count = sum(ids.get(token) != token_id for token, token_id in own_ids.items())
    has_swapped_ids = any(ids.get(token, token_id) != token_id for token, token_id in own_ids.items())
    if has_swapped_ids or moved_count > len(own_ids) / 10:
        yield (
            f"task.tokenizer: {name} does not fit the model. {moved_count:,} of the {len(own_ids):,} tokens of {own}, "
            "with which it was pretrained, have another id or none. Remove task.tokenizer to use the model's own."
        )
    elif profile.vocab_size and id_count > profile.vocab_size:
        yield (
            f"task.tokenizer: {name} has {id_count:,} ids, and the model has only {profile.vocab_size:,}. "
            "Choose a tokenizer that fits, or call resize_token_embeddings in a factory."
        )


def _limit_doubts(settings: CausalSettings, data: DataSpec) -> Iterator[str]:
    profile = settings.model_profile
    if settings.vocab_size and profile.vocab_size and settings.vocab_size != profile.vocab_size:
        yield (
            f"task.vocab_size is {settings.vocab_size:,}, but it does not resize this Hugging Face model, which has "
            f"{profile.vocab_size:,} tokens. Remove it, or call resize_token_embeddings in a factory."
        )
    # A packed row is longer than any of the sequences that the model sees.
    longest = 0 if "position_ids" in data.columns else data.columns["input_ids"].shape[0]
    if profile.context_length and longest > profile.context_length:
        yield (
            f"The longest row has {longest:,} tokens, and the model was made for {profile.context_length:,}. "
            "Set task.max_length to cut rows."
        )


def _argument_doubts(settings: CausalSettings) -> Iterator[str]:
    profile = settings.model_profile
    for name in causal_models.unread_options(profile.config, profile.library_arguments):
        yield f"task.model_args.{name} has no effect: a {profile.config.model_type} model has no such setting."
    if not settings.hub_model:
        return

    arguments = settings.model_args
    for name in ("dtype", "torch_dtype"):
        if arguments.get(name) not in _HARMLESS_DTYPES:
            yield f"task.model_args.{name} does not set the precision: weights train in fp32. Use train.precision."
    if arguments.get("use_cache"):
        yield "task.model_args.use_cache has no effect, because training never uses the cache. Remove it."
    for name in ("revision", "subfolder"):
        if arguments.get(name) not in (None, "", "main") and settings.tokenizer is None:
            yield (
                f"task.model_args.{name} applies to the model and not to its tokenizer. "
                "Set task.tokenizer to say which tokenizer is meant."
            )
    if profile.config.is_encoder_decoder:
        yield (
            f"task.model: {settings.hub_model} is an encoder-decoder model, of which only the decoder is loaded. "
            "Name a decoder-only model, or train this one with a task of your own."
        )
