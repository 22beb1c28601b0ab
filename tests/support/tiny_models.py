"""Any of transformers' architectures, built small from its default config."""

import contextlib

import torch
import transformers
from transformers.models.auto import modeling_auto

# An architecture is built with the first of these that has it.
AUTO_CLASSES = {
    "AutoModelForImageTextToText": modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    "AutoModelForSeq2SeqLM": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "AutoModelForCausalLM": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "AutoModel": modeling_auto.MODEL_MAPPING_NAMES,
}
MODEL_TYPES = sorted({kind for names in AUTO_CLASSES.values() for kind in names})

_MOST_PARAMETERS = 30_000_000
_SIZES = {
    128: """hidden_size d_model n_embd embed_dim dim emb_dim embedding_size word_embed_proj_dim projection_dim
        moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_intermediate_size
        out_hidden_size q_lora_rank kv_lora_rank o_lora_rank lru_width attention_hidden_size""",
    256: """intermediate_size ffn_dim d_ff n_inner encoder_ffn_dim decoder_ffn_dim ffn_hidden_size hidden_dim mlp_dim
        intermediate_size_mlp dense_intermediate_size d_inner dff""",
    512: "vocab_size vocab_size_per_layer_input decoder_vocab_size",
    64: "head_dim d_kv v_head_dim qk_head_dim kv_channels global_head_dim attention_head_dim",
    32: "qk_rope_head_dim qk_nope_head_dim rotary_dim hidden_size_per_layer_input",
    4: """num_experts num_local_experts n_routed_experts moe_num_experts linear_num_value_heads
        linear_num_key_heads mamba_n_heads mamba_num_heads""",
    2: """num_attention_heads num_key_value_heads num_heads n_head n_heads encoder_attention_heads
        decoder_attention_heads attention_heads num_experts_per_tok moe_topk moe_k top_k_experts""",
    1: "n_group topk_group first_k_dense_replace n_groups mamba_n_groups",
}
_DEPTHS = "num_hidden_layers num_layers n_layer n_layers depth encoder_layers decoder_layers num_decoder_layers"
_SIZE_OF = {name: size for size, names in _SIZES.items() for name in names.split()}


def _shrunk(settings, depth):
    small, layers = {}, settings.get("num_hidden_layers")
    for name, value in settings.items():
        if name in ("out_features", "out_indices", "stage_names", "per_layer_config"):  # these follow from the rest
            continue
        if name in ("head_dim", "num_key_value_heads") and value is None:
            value = _SIZE_OF[name]
        elif name == "rope_parameters" and value and "vl" in settings.get("model_type", ""):
            value = value | {"mrope_section": [12, 12, 8]}
        elif isinstance(value, dict):
            value = _shrunk(value, depth)
        elif type(value) is int and name in _SIZE_OF:
            value = min(value, _SIZE_OF[name]) if _SIZE_OF[name] in (1, 2, 4, 512) else _SIZE_OF[name]
        elif type(value) is int and name in _DEPTHS.split():
            value = min(value, depth)
        elif type(value) is int and str(name).endswith(("token_id", "token_index")) and value >= 512:
            value = 400 + value % 100
        elif isinstance(value, list) and len(value) == layers:
            value = value[:depth]
        small[name] = value
    return small


def auto_class(model_type):
    return getattr(transformers, next(name for name, kinds in AUTO_CLASSES.items() if model_type in kinds))


def tiny_model(model_type, depth, **settings):
    """In BF16, with matrices that every format holds exactly, under differing scales. None if it cannot be built so."""
    with contextlib.suppress(Exception):
        kind = transformers.CONFIG_MAPPING[model_type]
        config = kind.from_dict(_shrunk(kind().to_dict(), depth) | settings)
        with torch.device("meta"):
            if auto_class(model_type).from_config(config).num_parameters() > _MOST_PARAMETERS:
                return None
        torch.manual_seed(0)
        model = auto_class(model_type).from_config(config, dtype=torch.bfloat16).eval()
        for param in model.parameters():
            if param.dim() > 1 and param.is_floating_point():
                rows, cols = (torch.arange(side) // 32 for side in param.shape[-2:])
                codes = torch.randint(-4, 5, param.shape)
                codes[..., ::16] = 6 * (2 * (codes[..., ::16] % 2) - 1)  # E2M1's largest, in each block
                param.data.copy_(codes * 2.0 ** ((rows[:, None] + cols) % 3 - 9))
            elif param.is_floating_point():  # so that one which is not loaded shows
                param.data.copy_((param + torch.randint(1, 4, param.shape) / 64).bfloat16())
        return model
    return None


STACKED_EXPERTS = "llama4_text", "gemma4_text", "qwen3_vl_moe", "granitemoe"


def model_with_stacks(model_type):
    """Every format holds its experts exactly along their inputs."""
    gemma = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 128}
    model = tiny_model(model_type, 2, **gemma if model_type == "gemma4_text" else {})
    if model_type == "qwen3_vl_moe":
        model.config.text_config.norm_topk_prob = True  # as published, for engines
    for name, param in model.named_parameters():
        if model_type in ("llama4_text", "gpt_oss") and ".experts." in name and param.dim() == 3:
            param.data = torch.randint_like(param, -4, 5) / 256
            param.data[:, ::16] = 6 / 256
    return model


def meta_model(model_type, depth):
    """With no values; at its default size if it cannot be built small. None if it cannot be built at all."""
    for resize in (lambda config: config.from_dict(_shrunk(config.to_dict(), depth)), lambda config: config):
        with contextlib.suppress(Exception), torch.device("meta"):
            return auto_class(model_type).from_config(resize(transformers.CONFIG_MAPPING[model_type]()))
    return None
