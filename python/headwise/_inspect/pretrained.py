"""Loads a transformers model, by name or folder, and runs it for the commands."""

import inspect
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers

from .. import transformers as _registers_headwise  # noqa: F401
from .._engine.fallback import FallbackWarning
from .._io.log import log
from .capture import Capture, capture
from .media import FRAMES_PER_SECOND, open_picture, open_sound
from .patching import Effects, patch
from .returned_maps import MOST_TOKENS, asked_stacks
from .roles import copy_length, repeated_tokens, role_scores
from .table import HeadTable
from .tokens import token_labels

_MOST_GENERATED = 64
#: What a model takes, by the name of its main input.
_KINDS = {"input_ids": "text", "pixel_values": "image", "input_features": "audio", "input_values": "audio"}
_CONFIGS_OF_TASKS = {
    "ForCausalLM": transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
    "ForMaskedLM": transformers.MODEL_FOR_MASKED_LM_MAPPING,
    "ForSeq2SeqLM": transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
    "ForSpeechSeq2Seq": transformers.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING,
    "ForImageTextToText": transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
}


class Pretrained:
    def __init__(self, name: str, kind: str, loaders: tuple[str, ...] = (), *, as_saved: bool = False) -> None:
        """`kind` is text, image or audio. `loaders` are the tasks to try, as in the names of the Auto classes."""
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self.name = name
        self.config = config = self._load(transformers.AutoConfig)
        self.decodes = config.is_encoder_decoder
        if self.decodes:
            loaders = ("ForImageTextToText",) if kind == "image" else ("ForSeq2SeqLM", "ForSpeechSeq2Seq")
        task = next((x for x in loaders if type(config) in _CONFIGS_OF_TASKS[x]), "")
        loader = getattr(transformers, f"AutoModel{task}")
        if as_saved and config.architectures:  # With the head of whatever task it was saved for.
            loader = getattr(transformers, config.architectures[0], loader)
        self.decodes &= kind != "image" or bool(task)  # A detector's decoder has queries of its own, and no text.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FallbackWarning)  # Such a model is seen by the maps that it returns.
            self.model = self._load(loader, attn_implementation="headwise", dtype=torch.float32).eval()
        self.returns_maps = bool(asked_stacks(self.model))
        self.takes: str = _KINDS.get(self.model.main_input_name, self.model.main_input_name)
        self.tokenizer: Any = self._load(transformers.AutoTokenizer) if self.takes == "text" or self.decodes else None

    def _load(self, loader: Any, **arguments: Any) -> Any:
        try:
            return loader.from_pretrained(self.name, **arguments)
        except OSError as error:
            reason = str(error).splitlines()[0]
            raise ValueError(
                f"{self.name} is no model of ours, and transformers cannot load it by name or folder: {reason}"
            ) from None
        except ImportError as error:
            raise RuntimeError(f"{self.name} needs a package that is missing: {' '.join(str(error).split())}") from None

    def require_text(self, command: str) -> None:
        if self.takes != "text":
            raise ValueError(f"{command} takes a model that reads text, and {self.name} takes {self.takes}")

    def most_tokens(self) -> int | None:
        config = self.config
        positions = getattr(config, "max_position_embeddings", None) or getattr(config, "max_target_positions", None)
        # XLNet, which has no limit, gives −1.
        limits = [min(positions, self.tokenizer.model_max_length)] if positions is not None and positions > 0 else []
        return min(limits + [MOST_TOKENS] * self.returns_maps, default=None)

    def _encoding(self, texts: Sequence[str]) -> Any:
        """Of one text or of a pair. What is too long is cut, from the longer text."""
        for number, text in enumerate(texts if len(texts) > 1 else ()):
            if not self.tokenizer(text, add_special_tokens=False, verbose=False).input_ids:
                raise ValueError(f"the {('first', 'second')[number]} text has no tokens")
        encoding = self.tokenizer(*texts, return_tensors="pt", verbose=False)
        length, limit = encoding.input_ids.shape[1], self.most_tokens()
        if length == 0:
            raise ValueError("the text has no tokens")
        if limit is not None and length > limit:
            whose = (
                "the limit for attention of its own," if self.returns_maps and limit == MOST_TOKENS else "the model's"
            )
            what = "pair" if len(texts) > 1 else "text"
            log.warning("the %s has %d tokens, and is cut to %s %d", what, length, whose, limit)
            encoding = self.tokenizer(*texts, return_tensors="pt", truncation=True, max_length=limit)
        return encoding

    def encode(self, text: str) -> torch.Tensor:
        ids: torch.Tensor = self._encoding([text]).input_ids
        return ids

    def encode_texts(self, texts: Sequence[str]) -> tuple[dict[str, Any], dict[str, Any]]:
        """The model's inputs, and the arguments that label them in a report."""
        encoding = self._encoding(texts)
        inputs = {"input_ids": encoding.input_ids}
        if "token_type_ids" in encoding and "token_type_ids" in inspect.signature(self.model.forward).parameters:
            inputs["token_type_ids"] = encoding.token_type_ids
        if len(texts) > 1 and self.tokenizer.num_special_tokens_to_add(pair=True) == 0:
            log.warning("%s has no separator for a pair, so it reads the two texts with nothing between", self.name)
        owners = encoding.sequence_ids() if encoding.is_fast else []
        return inputs, {
            "tokens": token_labels(self.tokenizer, encoding.input_ids[0].tolist()),
            "second_text_start": owners.index(1) if 1 in owners else None,
            "offsets": encoding.encodings[0].offsets if encoding.is_fast else None,
        }

    def encode_image(self, picture: Any) -> dict[str, Any]:
        # Without a crop, the patches lie on the whole picture as the page shows it.
        processor = self._load(transformers.AutoImageProcessor)
        side = self.config.image_size if getattr(processor, "do_center_crop", False) else None
        whole = {"do_center_crop": False, "size": {"height": side, "width": side}} if side else {}
        return dict(processor(picture, return_tensors="pt", **whole))

    def encode_audio(self, samples: Any, rate: int) -> dict[str, Any]:
        import soxr

        extractor = self._load(transformers.AutoFeatureExtractor)
        most = MOST_TOKENS // FRAMES_PER_SECOND if self.returns_maps else len(samples)
        if len(samples) > (limit := getattr(extractor, "chunk_length", None) or most) * rate:
            log.warning("the sound lasts %.1f s, and is cut to the model's %d", len(samples) / rate, limit)
            samples = samples[: limit * rate]
        if len(samples) < rate / 10:
            raise ValueError(f"the sound lasts {len(samples) / rate:.3f} s; expected 0.1 or more")
        own = extractor.sampling_rate
        return dict(extractor(soxr.resample(samples, rate, own), sampling_rate=own, return_tensors="pt"))

    def decoder_ids(self, inputs: dict[str, Any], target: str | None) -> Any:
        """Those of `target`, or else of what the model generates greedily."""
        if target is None:
            options = {"max_new_tokens": _MOST_GENERATED, "do_sample": False, "return_dict_in_generate": True}
            return self.model.generate(**inputs, **options)["sequences"]
        ids = self.encode(target)
        # Whisper's tokenizer puts the decoder's first tokens there itself.
        return ids if self.takes == "audio" else self.model.prepare_decoder_input_ids_from_labels(ids)


@torch.no_grad()
def run_pretrained(
    name: str, texts: Sequence[str], target: str | None, image: Path | None, audio: Path | None
) -> tuple[Capture, dict[str, Any]]:
    """What was captured, and the arguments that label its report."""
    kind = "image" if image is not None else "audio" if audio is not None else "text"
    labels: dict[str, Any] = {}
    if image is not None:
        labels["image"] = open_picture(image)
    if audio is not None:
        labels["audio"] = open_sound(audio)
    loaded = Pretrained(name, kind)
    if loaded.takes != kind:
        advice = f"give it --{loaded.takes}" if loaded.takes in _KINDS.values() else "use headwise.capture in Python"
        raise ValueError(f"{name} takes {loaded.takes}; {advice}")
    if target is not None and not loaded.decodes:
        raise ValueError(f"--target is for an encoder-decoder, which {name} is not")
    if image is not None:
        inputs = loaded.encode_image(labels["image"])
    elif audio is not None:
        inputs = loaded.encode_audio(*labels["audio"])
    else:
        inputs, labels = loaded.encode_texts(texts)
    if loaded.decodes:
        inputs["decoder_input_ids"] = loaded.decoder_ids(inputs, target)
        labels["target_tokens"] = token_labels(loaded.tokenizer, inputs["decoder_input_ids"][0].tolist())
    with capture(loaded.model) as captured:
        loaded.model(**inputs)
    if captured._recorder.layer_count() == 0:
        raise ValueError(f"{name} has no attention that runs through Headwise, and returns no attention maps")
    return captured, labels | {"tokenizer": loaded.tokenizer}


@torch.no_grad()
def score_pretrained(name: str, length: int | None, samples: int, seed: int) -> HeadTable:
    """Each head's scores for `headwise heads`, on random tokens that are then repeated."""
    loaded = Pretrained(name, "text")
    loaded.require_text("heads")
    tokenizer = loaded.tokenizer
    # Whatever the tokenizer puts around a text. Without that, heads rest on a first token of the model's own.
    marked = tokenizer("a", return_special_tokens_mask=True)
    inner = [place for place, is_special in enumerate(marked.special_tokens_mask) if not is_special]
    before, after = marked.input_ids[: inner[0]], marked.input_ids[inner[-1] + 1 :]
    if not before and not after and tokenizer.bos_token_id is not None:
        before = [tokenizer.bos_token_id]
    limit = loaded.most_tokens()
    length = copy_length(length, limit and limit - len(before) - len(after), name)
    words = min(len(tokenizer), loaded.model.get_input_embeddings().num_embeddings)
    vocabulary = sorted(set(range(words)) - set(tokenizer.all_special_ids))
    ids = torch.tensor([[*before, *row, *after] for row in repeated_tokens(vocabulary, length, samples, seed).tolist()])
    model = loaded.model.base_model
    with capture(model) as captured:
        model(input_ids=ids, **{"decoder_input_ids": ids} if loaded.decodes else {})
    return role_scores(captured, samples, len(before), length)


def _one_token(loaded: Pretrained, option: str, text: str, follows_a_word: bool) -> int:
    """A shell drops the space that most tokenizers count as part of a word, so it is put back where one is due."""
    spelled = " " + text if follows_a_word and text[:1].isalnum() else text
    ids = loaded.tokenizer(spelled, add_special_tokens=False).input_ids
    if len(ids) != 1 or ids[0] == loaded.tokenizer.unk_token_id:
        pieces = token_labels(loaded.tokenizer, ids)
        raise ValueError(f"{option} must be one token of the model's, and {spelled!r} becomes {pieces}")
    if spelled != text and token_labels(loaded.tokenizer, ids) == [spelled]:
        log.info("%s is taken as the token %r", option, spelled)
    return int(ids[0])


def patch_pretrained(
    name: str,
    texts: tuple[str, str],
    answers: tuple[str, str],
    on_progress: Callable[[int, int], object],
    **options: Any,
) -> Effects:
    """On the logit of the first answer less that of the second: after the text, or at its mask token."""
    loaded = Pretrained(name, "text", ("ForMaskedLM", "ForCausalLM"))
    loaded.require_text("patch")
    model, (clean, corrupt) = loaded.model, map(loaded.encode, texts)
    if model.get_output_embeddings() is None:
        raise ValueError(f"patch takes a language model, and {name} predicts no tokens; use headwise.patch in Python")
    if clean.shape != corrupt.shape:
        shown = [token_labels(loaded.tokenizer, ids[0].tolist())[:60] for ids in (clean, corrupt)]
        raise ValueError(
            f"--clean has {clean.shape[1]} tokens and --corrupt {corrupt.shape[1]}, and they must line up: "
            f"{shown[0]} and {shown[1]}"
        )
    place, extra = -1, {}
    if loaded.decodes:
        extra = {"decoder_input_ids": torch.tensor([[model.generation_config.decoder_start_token_id]])}
    elif type(loaded.config) in transformers.MODEL_FOR_MASKED_LM_MAPPING:
        masks = [(ids[0] == loaded.tokenizer.mask_token_id).nonzero().flatten().tolist() for ids in (clean, corrupt)]
        if len(masks[0]) != 1 or masks[0] != masks[1]:
            raise ValueError(
                f"{name} fills in a gap; put one {loaded.tokenizer.mask_token} at the same place in both texts"
            )
        place = masks[0][0]
    elif "logits_to_keep" in inspect.signature(model.forward).parameters:
        extra = {"logits_to_keep": 1}  # type: ignore[dict-item]
    follows_a_word = not texts[0][-1:].isspace()
    answer = _one_token(loaded, "--answer", answers[0], follows_a_word)
    against = _one_token(loaded, "--against", answers[1], follows_a_word)
    if answer == against or torch.equal(clean, corrupt):
        raise ValueError(f"{'--answer and --against' if answer == against else '--clean and --corrupt'} are the same")

    def difference(output: Any) -> Any:
        return output.logits[0, place, answer] - output.logits[0, place, against]

    model.requires_grad_(False)
    inputs = ({"input_ids": ids, **extra} for ids in (clean, corrupt))
    return patch(model, difference, *inputs, on_progress=on_progress, **options)
