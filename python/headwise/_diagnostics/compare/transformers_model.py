"""A model of transformers or sentence-transformers, as it loads by itself and with Headwise."""

from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from typing import Any

import transformers

from ..._engine.fallback import report_fallback
from ..status import status
from .comparison import Announce, compare
from .runner import Job, Runner
from .texts import NEW_TOKENS, Texts
from .torch_jobs import Encode, Forward, Generate, silence_transformers
from .verdict import Verdict

_LONGEST = 8192
_GENERATING = ("AutoModelForCausalLM", "AutoModelForSeq2SeqLM")
_HEADS = ("ForSequenceClassification", "ForTokenClassification", "ForQuestionAnswering")


@dataclass(frozen=True)
class _Choice:
    name: str
    #: The class that a user would load it with.
    loader: str
    #: The positions that it has.
    length: int


def _loader_of(name: str, config: Any) -> str:
    architecture = (config.architectures or [""])[0]
    if head := next((head for head in _HEADS if architecture.endswith(head)), None):
        return f"AutoModel{head}"
    if find_spec("sentence_transformers") and transformers.utils.has_file(name, "modules.json"):
        return "SentenceTransformer"
    if config.is_encoder_decoder:
        return "AutoModelForTextEncoding" if "Encoder" in architecture else "AutoModelForSeq2SeqLM"
    is_decoder = architecture.endswith(("ForCausalLM", "LMHeadModel", "ForConditionalGeneration"))
    return "AutoModelForCausalLM" if is_decoder else "AutoModel"


def _switch(model: Any, wants_unpad: bool) -> bool:
    """Reports what stays with transformers, and says whether the model is then unpadded."""
    from ...transformers import unpad

    if wants_unpad:
        try:
            unpad(model)
        except ValueError as refusal:
            report_fallback(str(refusal))
    if not status(model).unpadded:
        outermost = next(x for x in model.modules() if isinstance(x, transformers.PreTrainedModel))
        try:
            outermost.set_attn_implementation("headwise")
        except ValueError as refusal:
            report_fallback(str(refusal))
    found = status(model)
    for part, reason in found.with_host.items():
        if part != "padding":  # Either there is none, or the refusal has said why.
            report_fallback(f"{part}, since {reason}")
    return found.unpadded


def _load(choice: _Choice, texts: Texts, is_ours: bool) -> Job:
    silence_transformers()
    job: Job
    if choice.loader == "SentenceTransformer":
        from sentence_transformers import SentenceTransformer

        model = SentenceTransformer(choice.name, device="cpu")
        job = Encode(model, [text for batch in texts.batches() for text in batch])
    else:
        model = getattr(transformers, choice.loader).from_pretrained(choice.name, trust_remote_code=False)
        if model.main_input_name != "input_ids":
            raise ValueError(f"{choice.name} takes {model.main_input_name}; expected a model of text")
        tokenizer = transformers.AutoTokenizer.from_pretrained(choice.name, trust_remote_code=False)
        length = min(choice.length, tokenizer.model_max_length)
        tokenize = partial(tokenizer, truncation=True, return_tensors="pt")
        if choice.loader in _GENERATING:
            prompt, limit = texts.prompt()
            job = Generate(model, tokenize(prompt, max_length=min(limit, length - NEW_TOKENS)), NEW_TOKENS)
        else:
            tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
            job = Forward(model, [tokenize(batch, padding=True, max_length=length) for batch in texts.batches()])
    if is_ours:
        job.is_unpadded = _switch(model, choice.loader not in _GENERATING)
    return job


def _lines(choice: _Choice, is_unpadded: bool) -> str:
    if choice.loader == "SentenceTransformer":
        module, call, setting = "sentence_transformers", "", "model_kwargs={'attn_implementation': 'headwise'}"
    else:
        module, call, setting = "transformers", ".from_pretrained", "attn_implementation='headwise'"
    load = f"{choice.loader}{call}({choice.name!r}"
    model = f"headwise.transformers.unpad({load}))" if is_unpadded else f"{load}, {setting})"
    return f"import headwise.transformers\nfrom {module} import {choice.loader}\nmodel = {model}"


def compare_transformers(name: str, texts: Texts, rounds: int, announce: Announce) -> Verdict:
    silence_transformers()
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise ValueError(f"transformers cannot load {name}: {error}") from None
    length = getattr(config.get_text_config(), "max_position_embeddings", None) or _LONGEST
    choice = _Choice(name, _loader_of(name, config), min(length, _LONGEST))
    if choice.loader in _GENERATING:
        task = f"transformers writes {NEW_TOKENS} tokens after {'your' if texts.are_given else 'a sample'} prompt"
    else:
        task = f"{choice.loader} runs {texts.describe_batches()}"
    with Runner(partial(_load, choice, texts, False)) as stock, Runner(partial(_load, choice, texts, True)) as ours:
        found = compare(task, stock.run, ours.run, rounds, announce)
    return Verdict(found, 16 if "16" in str(config.dtype) else 32, _lines(choice, found.ours.is_unpadded))
