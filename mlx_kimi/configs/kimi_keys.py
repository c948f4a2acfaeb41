"""Every key that a Kimi config is known to have, so that a new one is not ignored in silence."""

from collections.abc import Iterator, Mapping
from typing import Any

# What transformers writes for any model: provenance, token ids, and settings for training and for its own `generate`.
_BOILERPLATE = """
    add_cross_attention architectures auto_map bad_words_ids begin_suppress_tokens chunk_size_feed_forward
    cross_attention_hidden_size diversity_penalty do_sample dtype early_stopping encoder_no_repeat_ngram_size
    exponential_decay_length_penalty finetuning_task generation_config gradient_checkpointing id2label
    initializer_range is_decoder is_encoder_decoder label2id length_penalty max_length min_length model_type
    no_repeat_ngram_size num_beam_groups num_beams num_return_sequences output_attentions output_hidden_states
    output_router_logits output_scores prefix pretraining_tp problem_type pruned_heads remove_invalid_values
    repetition_penalty return_dict return_dict_in_generate suppress_tokens task_specific_params temperature
    tf_legacy_loss tie_encoder_decoder tie_word_embeddings tokenizer_class top_k top_p torch_dtype torchscript
    transformers_version typical_p use_bfloat16 use_cache attention_dropout
"""
# Keys that are read outside the configs, or that change nothing once the supported values are checked. No layer has
# rotary positions, for example.
_OTHER_TEXT_KEYS = """
    text_config vision_config media_proc_cfg projector chat_defaults quantization quantization_config ignore_index
    image_placeholder head_dim max_position_embeddings model_max_length num_key_value_heads rope_theta
    rope_parameters gguf_tokenizer use_grouped_topk activation_situ_beta activation_situ_linear_beta
"""
_OTHER_KEYS = {
    "": _OTHER_TEXT_KEYS,
    "linear_attn_config": "",
    "dsa_config": "index_skip_topk_offset",
    "vision_config": "init_pos_emb_time mm_hidden_size",
}


def unknown_in(section: str, values: Mapping[str, Any], read: set[str]) -> Iterator[str]:
    """Yields a section's keys that have a value, but were not `read` and are not known to be harmless."""
    known = read | {*_BOILERPLATE.split(), *_OTHER_KEYS[section].split()}
    for key, value in values.items():
        if not (value is None or key in known or key.startswith("_") or key.endswith("_token_id")):
            yield f"{section}.{key}".removeprefix(".")
