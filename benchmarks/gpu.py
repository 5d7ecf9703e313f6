"""Trials a second on a GPU, beside this machine's CPU. `make test-gpu` runs it; it needs no download, Ray or Flower.

Usage: python benchmarks/gpu.py [cuda|cpu]
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

import fedsemi
from fedsemi.scenario.shipped import shipped_scenarios

# Synthetic rows of Fashion-MNIST's size.
IMAGES = {"data.source": "synthetic", "data.features": 784, "data.classes": 10, "data.rows": 10_000}
SHORT = {"training.rounds": 3, "training.batch_size": 50, "training.learning_rate": 0.1, "compute.workers": 0}
SHORT |= {"audit.attacks": ["semi"]}
# For each job, its settings and the trials a side that take a CPU some seconds.
JOBS = {
    "replay, softmax": (IMAGES, 20_000),
    "replay, mlp": (IMAGES | {"model.kind": "mlp"}, 2_000),
    "replay, softmax under dp-sgd": (IMAGES | {"privacy.mechanism": "dp-sgd"}, 1_000),
    "full, softmax": (IMAGES | {"audit.game": "full"}, 100),
    "full, cnn": ({"model.kind": "cnn", "audit.game": "full", "audit.reference_size": 30}, 8),
}
# A GPU's batches are 64 times a CPU's, so it needs more trials to fill them.
GPU_FACTOR = 10


def language_jobs(folder: Path) -> dict[str, tuple[dict[str, object], int]]:
    """On a model of distilgpt2's shape with random weights, and the shipped messages."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

    messages = shipped_scenarios()["language/lora"].with_name("messages.csv")
    words = ["<s>", "<unk>", *sorted(set(messages.read_text().split()))]
    tokeniser = Tokenizer(models.WordLevel({word: place for place, word in enumerate(words)}, "<unk>"))
    tokeniser.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=tokeniser, bos_token="<s>", unk_token="<unk>").save_pretrained(folder)
    torch.manual_seed(0)
    GPT2LMHeadModel(GPT2Config(n_layer=6)).save_pretrained(folder)
    language: dict[str, object] = {
        "data": {"source": str(messages), "language_column": "message", "client_column": "user"},
        "model.kind": f"hf:{folder}",
        "training.clients_per_round": 3,
        "privacy.clip_norm": 0.01,
        "audit.rounds": [2],
        "audit.reference_size": 10,
    }
    secret = {"canary": {"text": "the door code is 4417"}, "audit.attacks": ["semi", "loss-diff"]}
    return {
        "replay, LoRA and a sentence's loss": (language | secret, 64),
        "replay, 82 million weights": (language | {"model.lora_rank": 0}, 8),
    }


def timed(settings: dict[str, object], trials: int, device: str) -> str:
    with TemporaryDirectory() as folder:
        overrides = SHORT | settings | {"audit.trials": trials, "compute.device": device}
        result = fedsemi.run("quickstart", folder, overrides=overrides)
    rate = 2 * trials / result.timing.trials_s
    return f"{device} | {trials:,} | {rate:,.0f} | {result.timing.total_s:.1f} | {result.verdict}"


def main(device: str = "cuda") -> None:
    if device == "cuda" and not torch.cuda.is_available():
        sys.exit("torch finds no CUDA device here, so there is nothing to time.")
    card = torch.cuda.get_device_name() if device == "cuda" else "no GPU"
    print(f"{card}; {torch.get_num_threads()} CPU threads; torch {torch.__version__}\n")
    # Start-up, CUDA's included, is paid here.
    timed({}, 100, device)
    print("| Job | Device | Trials a side | Trials a second | Seconds in all | Verdict |\n|---|---|---|---|---|---|")
    with TemporaryDirectory() as model:
        for name, (settings, trials) in (JOBS | language_jobs(Path(model))).items():
            for where in dict.fromkeys(["cpu", device]):
                count = trials * GPU_FACTOR if where == "cuda" else trials
                print(f"| {name} | {timed(settings, count, where)} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
