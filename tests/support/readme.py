"""The README's job, as it is written: fine-tune and export, and then load in another process."""

import sys

from programs import ROOT, blocks_of, command

HUB_NAME = "HuggingFaceTB/SmolLM2-135M"


def save_stand_in(work):
    """A tiny Llama, in a folder that `from_pretrained` takes for the hub's name when it runs in `work`."""
    import tokenizers
    import transformers

    letters = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0, "e": 1, "t": 2}, []))
    transformers.PreTrainedTokenizerFast(tokenizer_object=letters).save_pretrained(work / HUB_NAME)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(**sizes, vocab_size=3, tie_word_embeddings=True)
    transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(work / HUB_NAME)


def run_job(work, **settings):
    """What the two scripts print."""
    for name, script in zip(("finetune.py", "load.py"), blocks_of(ROOT / "README.md"), strict=True):
        (work / name).write_text(script)
    trained = command(sys.executable, "finetune.py", cwd=work, **settings).ok()
    return trained, command(sys.executable, "load.py", cwd=work, **settings).ok()
