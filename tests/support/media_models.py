"""Tiny random models that take pictures or sound, saved with their processors.

Each encoder has more layers than its language model, and another width, so that mistaking one for the other shows.
"""

import json

import torch
import transformers as tf

from tests.support.models import BYTES, SIZES, byte_level

PICTURE_FAMILIES = ("idefics3", "smolvlm", "gemma3", "llava", "qwen2_5_vl", "qwen3_vl")
SOUND_FAMILIES = ("qwen2_audio", "voxtral")
FAMILIES = PICTURE_FAMILIES + SOUND_FAMILIES
# Prime, so that no number of ranks divides it.
VOCABULARY = 307
_TEXT = SIZES | {"vocab_size": VOCABULARY, "max_position_embeddings": 2048, "bos_token_id": None, "pad_token_id": None}
_VISION = {"hidden_size": 48, "intermediate_size": 64, "initializer_range": 0.1}
_SQUARE_VISION = {**_VISION, "num_hidden_layers": 3, "num_attention_heads": 2, "image_size": 16, "patch_size": 4}
_MEL_BINS = 16
_WHISPER = {
    "num_mel_bins": _MEL_BINS,
    "d_model": 16,
    "encoder_layers": 3,
    "encoder_attention_heads": 2,
    "encoder_ffn_dim": 64,
}


def kind_of(family):
    return "audio" if family in SOUND_FAMILIES else "image"


def _template(placeholder, takes_text=True):
    """The text tests' template, with parts. Some real ones take only parts, and lose a content that is plain text."""
    parts = (
        "{% for part in m.content %}{% if part.type == 'text' %}{{ part.text }}"
        f"{{% elif part.type in ('image', 'audio') %}}{placeholder}{{% endif %}}{{% endfor %}}"
    )
    content = "{% if m.content is string %}{{ m.content }}{% else %}" + parts + "{% endif %}" if takes_text else parts
    return (
        "{% for m in messages %}<|start|>{{ m.role }}\n" + content + "<|end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
    )


def _tokenizer(template, special, first_id=256, **named):
    """A token for each byte. The special tokens get the ids from `first_id` on."""
    special = [*special, "<|start|>", "<|end|>", "<|pad|>"]
    tokenizer = byte_level([*BYTES[:first_id], *special, *BYTES[first_id:]])
    tokenizer.add_special_tokens(special)
    return tf.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        eos_token="<|end|>",
        pad_token="<|pad|>",
        chat_template=template,
        model_input_names=["input_ids", "attention_mask"],
        extra_special_tokens=named,
    )


def _text(tokenizer, **more):
    return {**_TEXT, "eos_token_id": tokenizer.eos_token_id, **more}


def _save_with_video(folder, processor_class, tokenizer, images, video_processor_type, **settings):
    """These processors have a video part, which needs torchvision. So their files are written one by one."""
    tokenizer.save_pretrained(folder)
    named = {"processor_class": processor_class}
    own = json.loads(images.to_json_string())
    video = {name: value for name, value in own.items() if name != "image_processor_type"}
    files = {
        "preprocessor_config": own,
        "video_preprocessor_config": {**video, "video_processor_type": video_processor_type},
    }
    for name, content in (files | {"processor_config": settings}).items():
        (folder / f"{name}.json").write_text(json.dumps(content | named))


def _idefics3(folder, family):
    """A picture is cut into tiles, each of 4 tokens, and comes once more whole."""
    tiles = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    special = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", "<video>", *tiles]
    tokenizer = _tokenizer(_template("<image>", takes_text=family == "smolvlm"), special)
    sizes = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}
    if family == "smolvlm":
        images = tf.SmolVLMImageProcessorPil(**sizes)
        _save_with_video(folder, "SmolVLMProcessor", tokenizer, images, "SmolVLMVideoProcessor", image_seq_len=4)
    else:
        images = tf.Idefics3ImageProcessorPil(**sizes)
        tf.Idefics3Processor(images, tokenizer, 4, tokenizer.chat_template).save_pretrained(folder)
    return {
        "text_config": _text(tokenizer, model_type="llama"),
        "vision_config": dict(_SQUARE_VISION),
        "image_token_id": tokenizer.convert_tokens_to_ids("<image>"),
        "pad_token_id": tokenizer.pad_token_id,
    }


def _gemma3(folder, family):
    named = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    tokenizer = _tokenizer(_template("<start_of_image>"), named.values(), **named)
    images = tf.Gemma3ImageProcessorPil(size={"height": 16, "width": 16})
    tf.Gemma3Processor(images, tokenizer, tokenizer.chat_template, image_seq_length=4).save_pretrained(folder)
    window = {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"], "query_pre_attn_scalar": 8}
    return {
        "text_config": _text(tokenizer, **window),
        "vision_config": {**_SQUARE_VISION, "vision_use_head": False},
        "mm_tokens_per_image": 4,
        **{f"{name}_index": tokenizer.convert_tokens_to_ids(token) for name, token in named.items()},
    }


def _llava(folder, family):
    tokenizer = _tokenizer(_template("<image>\n"), ["<image>"])
    images = tf.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size={"height": 16, "width": 16})
    processor = tf.LlavaProcessor(
        images, tokenizer, 8, "default", tokenizer.chat_template, num_additional_image_tokens=1
    )
    processor.save_pretrained(folder)
    return {
        "text_config": _text(tokenizer, model_type="llama"),
        "vision_config": {**_SQUARE_VISION, "model_type": "clip_vision_model", "patch_size": 8},
        "image_token_index": tokenizer.convert_tokens_to_ids("<image>"),
        "image_seq_length": 4,
    }


def _qwen_vl(folder, family):
    """A token stands for 8 by 8 pixels, and a picture has 4 to 16."""
    named = {"vision_start": "<|vision_start|>", "image": "<|image_pad|>", "vision_end": "<|vision_end|>"}
    tokenizer = _tokenizer(_template("".join(named.values())), [*named.values(), "<|video_pad|>"])
    images = tf.Qwen2VLImageProcessorPil(patch_size=4, size={"shortest_edge": 16 * 16, "longest_edge": 32 * 32})
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
    vision = {**_VISION, "depth": 3, "num_heads": 2, "patch_size": 4, "out_hidden_size": _TEXT["hidden_size"]}
    if family == "qwen3_vl":
        _save_with_video(folder, "Qwen3VLProcessor", tokenizer, images, "Qwen3VLVideoProcessor")
        rope["mrope_interleaved"] = True
        vision |= {"num_position_embeddings": 16, "deepstack_visual_indexes": [0, 1]}
    else:
        _save_with_video(folder, "Qwen2_5_VLProcessor", tokenizer, images, "Qwen2VLVideoProcessor")
        vision |= {"window_size": 16, "fullatt_block_indexes": [1]}
    ids = {f"{name}_token_id": tokenizer.convert_tokens_to_ids(token) for name, token in named.items()}
    ids["video_token_id"] = tokenizer.convert_tokens_to_ids("<|video_pad|>")
    return {"text_config": _text(tokenizer, rope_parameters=rope), "vision_config": vision, **ids}


def _qwen2_audio(folder, family):
    """It hears 2 seconds where the real one hears 30, at 25 tokens a second."""
    special = ["<|audio_bos|>", "<|AUDIO|>", "<|audio_eos|>"]
    tokenizer = _tokenizer(_template("".join(special) + "\n"), special)
    features = tf.WhisperFeatureExtractor(feature_size=_MEL_BINS, chunk_length=2, return_attention_mask=True)
    tf.Qwen2AudioProcessor(features, tokenizer, tokenizer.chat_template).save_pretrained(folder)
    return {
        "text_config": _text(tokenizer, model_type="qwen2"),
        "audio_config": {**_WHISPER, "max_source_positions": 100, "initializer_range": 0.1},
        "audio_token_index": tokenizer.convert_tokens_to_ids("<|AUDIO|>"),
    }


def _voxtral(folder, family):
    """Its processor fixes the placeholder's id at 24, and 375 tokens for each 30 seconds that have begun.

    The real tokenizer is mistral-common's, which renders chats in Python. This one has a template instead.
    """
    tokenizer = _tokenizer(_template("[BEGIN_AUDIO][AUDIO]"), ["[AUDIO]", "[BEGIN_AUDIO]"], first_id=24)
    tf.VoxtralProcessor(tf.WhisperFeatureExtractor(feature_size=_MEL_BINS), tokenizer).save_pretrained(folder)
    sizes = {"hidden_size": 16, "intermediate_size": 64, "num_hidden_layers": 3, "num_attention_heads": 2}
    return {
        "text_config": _text(tokenizer, model_type="llama"),
        "audio_config": {**sizes, "num_mel_bins": _MEL_BINS, "initializer_range": 0.1},
        "audio_token_id": 24,
    }


_SAVE_PROCESSOR = {
    "idefics3": _idefics3,
    "smolvlm": _idefics3,
    "gemma3": _gemma3,
    "llava": _llava,
    "qwen2_5_vl": _qwen_vl,
    "qwen3_vl": _qwen_vl,
    "qwen2_audio": _qwen2_audio,
    "voxtral": _voxtral,
}


def _save_weights(model, folder, dtype):
    for name, weight in model.named_parameters():
        # Norms of one and biases of zero would hide a tensor that was never loaded. A faint projector would hide the
        # media, and Gemma 3's starts at zero.
        if weight.ndim == 1 or any(part in name for part in ("projector", "connector", "merger")):
            weight.data += torch.randn_like(weight) * 0.1
    model.to(dtype).save_pretrained(folder)
    return folder


def save_tiny_media_model(folder, family="idefics3", dtype=torch.float32, seed=0, **config):
    """A setting that is a dict, such as `text_config`, is laid over the family's."""
    folder.mkdir(parents=True, exist_ok=True)
    settings = _SAVE_PROCESSOR[family](folder, family)
    for name, value in config.items():
        settings[name] = settings.get(name, {}) | value if isinstance(value, dict) else value
    torch.manual_seed(seed)
    model = tf.AutoModelForMultimodalLM.from_config(tf.AutoConfig.for_model(family, **settings))
    return _save_weights(model, folder, dtype)


def save_tiny_whisper(folder, dtype=torch.float32, seed=0, seconds=30, **config):
    """A whole Whisper, as on the Hub, for `model.audioEncoder`. Its encoder hears `seconds` at a time."""
    decoder = {"decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 16, "max_target_positions": 8}
    tokens = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 0)
    settings = {**_WHISPER, **decoder, **tokens, "vocab_size": 11, "begin_suppress_tokens": None, "init_std": 0.1}
    whisper = tf.WhisperConfig(**settings | {"max_source_positions": 50 * seconds} | config)
    tf.WhisperFeatureExtractor(feature_size=whisper.num_mel_bins, chunk_length=seconds).save_pretrained(folder)
    torch.manual_seed(seed)
    return _save_weights(tf.WhisperForConditionalGeneration(whisper), folder, dtype)
