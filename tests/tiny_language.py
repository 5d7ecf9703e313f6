"""A causal language model with random weights, and a table of text for it."""

import csv

import numpy as np
import torch

WORDS = [f"w{number}" for number in range(40)]
SECRET = "my code is 4417"
VOCABULARY = {word: place for place, word in enumerate(["<s>", "<unk>", *WORDS, *SECRET.split()])}


def save_model(folder, config=None):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import AutoModelForCausalLM, GPT2Config, PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel(VOCABULARY, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=words, bos_token="<s>", unk_token="<unk>").save_pretrained(folder)
    sizes = {"vocab_size": len(VOCABULARY), "n_positions": 16, "n_embd": 16, "n_layer": 1, "n_head": 2}
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        config = config or GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, initializer_range=0.2)
        AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return f"hf:{folder}"


def language_settings(folder):
    """Overrides for 12 users, each of whose messages counts upwards from some word."""
    rng = np.random.default_rng(0)
    with (folder / "texts.csv").open("w", newline="") as file:
        rows = [(f"user{row % 12}", " ".join(WORDS[rng.integers(4) :][: rng.integers(2, 9)])) for row in range(96)]
        csv.writer(file).writerows([("user", "message"), *rows])
    return {
        "data": {"source": str(folder / "texts.csv"), "language_column": "message", "client_column": "user"},
        "model": {"kind": save_model(folder / "tiny"), "lora_rank": 4},
        "training.rounds": 2,
        "training.clients_per_round": 3,
        "audit": {"trials": 8, "reference_size": 10, "pairs": 50},
    }
