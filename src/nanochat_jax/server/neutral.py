"""Which of a request's parameters ask for nothing, and so can be dropped.

Clients that were written for OpenAI, vLLM, llama.cpp or Ollama send features that this server
lacks, mostly switched off. A parameter that is left after `drop_neutral` is honoured or refused.
"""

from collections.abc import Container
from typing import Any

# These never change a reply, whatever their value.
IGNORED = {
    # Who asks, and how to bill, store or schedule it.
    *("user", "safety_identifier", "metadata", "service_tier", "store", "priority"),
    *("request_id", "session_id", "chat_id"),
    # Hints for speed.
    *("prediction", "prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
    *("cache_prompt", "n_cache_reuse", "id_slot", "keep_alive", "cache_salt"),
    # How to load a model, which is loaded already.
    *("num_ctx", "num_batch", "num_gpu", "num_thread", "use_mmap", "use_mlock"),
    # What else to report about a stream.
    *("include_obfuscation", "continuous_usage_stats", "stream_interval", "sse_ping_interval"),
    *("timings_per_token", "return_progress"),
    # How to show reasoning, of which there is none, and how much of it to allow.
    *("include_reasoning", "reasoning_format", "separate_reasoning", "stream_reasoning"),
    *("reasoning_effort", "reasoning_summary", "reasoning_exclude"),
    # A hint of style, which OpenAI's own models are free to pass over.
    "verbosity",
    # Each only tunes a feature that is refused unless it is off.
    *("parallel_tool_calls", "length_penalty", "early_stopping", "guided_decoding_backend"),
    *("repeat_last_n", "repetition_penalty_range", "rep_pen_range", "rep_pen_slope"),
    *("penalize_nl", "penalize_newline"),
    *("dry_base", "dry_allowed_length", "dry_penalty_last_n", "dry_sequence_breakers"),
    *("mirostat_tau", "mirostat_eta", "xtc_threshold", "dynatemp_exponent", "truncation_side"),
}

# The values at which a feature is off, besides null. One that isn't listed is off when it is false
# or empty. It isn't off at 0, or `temprature: 0` would pass.
NEUTRAL: dict[str, tuple[Any, ...]] = {
    # OpenAI
    "tool_choice": ("none", "auto"),
    "function_call": ("none", "auto"),
    "response_format": ({"type": "text"}, {}),
    "logit_bias": ([],),  # as llama.cpp's clients send it
    "modalities": (["text"], []),
    "best_of": (1,),
    "top_logprobs": (0,),
    "web_search_options": (),  # even {} turns it on
    # vLLM, SGLang and transformers
    "top_k": (-1,),
    "top_a": (0,),
    "typical_p": (1,),
    "repetition_penalty": (1,),
    "no_repeat_ngram_size": (0,),
    "epsilon_cutoff": (0,),
    "eta_cutoff": (0,),
    "encoder_repetition_penalty": (1,),
    "encoder_no_repeat_ngram_size": (0,),
    "diversity_penalty": (0,),
    "penalty_alpha": (0,),
    "guidance_scale": (1,),
    "num_beams": (1,),
    "num_beam_groups": (1,),
    "num_return_sequences": (1,),
    "do_sample": (True,),
    "add_generation_prompt": (True,),
    "add_bos_token": (True,),
    "add_special_tokens": (True,),
    "skip_special_tokens": (True, False),  # the tokens that end a reply are never in its text
    "spaces_between_special_tokens": (True, False),
    "guided_json": (),  # {} asks for any JSON
    "thinking": ({"type": "disabled"}, False),
    # llama.cpp, KoboldCpp and Ollama
    "repeat_penalty": (1,),
    "rep_pen": (1,),
    "typical": (1,),
    "typ_p": (1,),
    "tfs": (1,),
    "tfs_z": (1,),
    "top_n_sigma": (-1, 0),
    "mirostat": (0,),
    "mirostat_mode": (0,),
    "dry_multiplier": (0,),
    "xtc_probability": (0,),
    "dynatemp_range": (0,),
    "smoothing_factor": (0,),
    "min_keep": (0, 1),
    "n_probs": (0,),
    "n_keep": (0,),
    "n_indent": (0,),
    "n_cmpl": (1,),
    "n_predict": (-1,),
    "num_predict": (-1,),
    "t_max_predict_ms": (-1, 0),
    "json_schema": (),  # {} asks for any JSON
}


def drop_neutral(fields: dict[str, Any], known: Container[str]) -> dict[str, Any]:
    """Returns the fields that ask for something. `known` are those that the route honours."""
    moot = _moot(fields)
    active = {}
    for name, value in fields.items():
        if name in known:
            is_neutral = value is None or value in NEUTRAL.get(name, ())
        elif isinstance(value, dict) and name not in NEUTRAL:  # a group, such as Ollama's `options`
            # `reasoning: {effort: ...}` is another spelling of `reasoning_effort`.
            is_neutral = name in IGNORED or all(
                _is_off(key, inner) or _is_off(f"{name}_{key}", inner)
                for key, inner in value.items()
            )
        else:
            is_neutral = _is_off(name, value)
        if not is_neutral and name not in moot:
            active[name] = value
    return active


def _is_off(name: str, value: Any) -> bool:
    if name in IGNORED or value is None:
        return True
    if name in NEUTRAL:
        return value in NEUTRAL[name]
    if name.startswith("min_") and value == 0:  # a floor that everything is above
        return True
    return value is False or value in ("", [], {})


def _moot(fields: dict[str, Any]) -> set[str]:
    """Returns the names of the fields that have no effect in this request."""
    biases = fields.get("logit_bias")
    is_moot = {
        "tools": fields.get("tool_choice") == "none",
        "functions": fields.get("function_call") == "none",
        "best_of": fields.get("best_of") == fields.get("n"),
        "add_generation_prompt": fields.get("continue_final_message") is True,
        "do_sample": fields.get("temperature") == 0,
        "logit_bias": isinstance(biases, dict) and all(bias == 0 for bias in biases.values()),
        # A chat's template has the BOS token either way.
        "add_special_tokens": "messages" in fields,
    }
    return {name for name in is_moot if is_moot[name]}
