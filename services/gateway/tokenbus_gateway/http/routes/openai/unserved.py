"""The fields of OpenAI's, vLLM's, SGLang's and llama.cpp's APIs that would change a reply, and are not served.

Each has the values with which it changes nothing, and so passes. A field that only tunes another, such as
`mirostat_tau`, is not listed.
"""

from tokenbus_common.protocol.validation import UnservedFields

SAMPLING: UnservedFields = {
    # vLLM
    "use_beam_search": (False,),
    "length_penalty": (1,),
    "allowed_token_ids": (),
    "logits_processors": ([],),
    "repetition_detection": (),
    "thinking_token_budget": (-1,),
    "truncation_side": ("left",),
    "prompt_logprobs": (),
    "logprob_token_ids": ([],),
    "return_tokens_as_token_ids": (False,),
    "prompt_embeds": (),
    "watermarking": (False,),
    "structural_tag": (),
    "guided_whitespace_pattern": (),
    # SGLang
    "regex": (),
    "ebnf": (),
    "min_new_tokens": (0,),
    "stop_regex": ([],),
    "no_stop_trim": (False,),
    "lora_path": (),
    "custom_logit_processor": (),
    # llama.cpp
    "grammar": ("",),
    "json_schema": (),
    "n_predict": (-1,),
    "n_probs": (0,),
    "typical_p": (1,),
    "tfs_z": (1,),
    "top_n_sigma": (-1, 0),
    "repeat_penalty": (1,),
    "dynatemp_range": (0,),
    "mirostat": (0,),
    "dry_multiplier": (0,),
    "xtc_probability": (0,),
    "lora": ([],),
    # transformers and OpenRouter
    "num_beams": (1,),
    "no_repeat_ngram_size": (0,),
    "top_a": (0,),
}

COMPLETIONS: UnservedFields = {**SAMPLING, "suffix": ("",)}

CHAT: UnservedFields = {
    **SAMPLING,
    # OpenAI
    "audio": (),
    "modalities": (["text"], []),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "moderation": (),
    # vLLM
    "best_of": (1,),
    "add_special_tokens": (False,),
    "chat_template": (),
    "documents": ([],),
    "include_reasoning": (True,),
}

RESPONSES: UnservedFields = {
    **SAMPLING,
    # These need stored state.
    "previous_response_id": (),
    "conversation": (),
    "prompt": (),
    "moderation": (),
}

EMBEDDINGS: UnservedFields = {
    # vLLM
    "add_special_tokens": (True,),
    "truncation_side": ("left",),
    "embed_dtype": ("float32",),
    "endianness": ("native", "little"),
    "normalize": (),
    "use_activation": (),
}

TOKENIZE: UnservedFields = {"chat_template": (), "return_token_strs": (False,)}
