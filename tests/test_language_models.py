"""Language models and text canaries, on a tiny model with random weights."""

import csv
import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from small import CPU, SMALL, small_federation, small_subject
from tiny_language import SECRET, VOCABULARY, save_model

import fedsemi
from fedsemi import InputError
from fedsemi.core.rng import Rng
from fedsemi.data.settings import Data
from fedsemi.data.sources import load_dataset
from fedsemi.models.language import PADDING, NextTokenLoss
from fedsemi.report.questions import secret_sentence
from fedsemi.simulator.batches import Batch
from fedsemi.simulator.evaluation import evaluate
from fedsemi.simulator.language_trainer import LanguageTrainer
from fedsemi.simulator.loop_trainer import LoopTrainer


def moved(parameters, count=1):
    """LoRA starts at zero, which would hide half of its gradients."""
    return parameters + 0.3 * Rng(CPU, 0).normal(count, parameters.shape[1])


def test_perplexity_is_that_of_transformers_itself(language):
    from transformers import AutoModelForCausalLM

    (federation, state), split = small_federation(language), small_subject(language).inputs.split
    plain = AutoModelForCausalLM.from_pretrained(language["model"]["kind"].removeprefix("hf:"))
    rows = [torch.tensor(row[row != PADDING])[None] for row in split.features[split.test]]
    with torch.no_grad():
        total = sum(float(plain(row, labels=row).loss) * (row.shape[1] - 1) for row in rows)
    found = evaluate(federation.system, state.parameters, federation.clients, split.test, "")
    assert found.perplexity == pytest.approx(math.exp(total / sum(row.shape[1] - 1 for row in rows)), rel=1e-4)


@pytest.mark.parametrize("rank", [4, 0])
def test_training_in_several_passes_equals_one_batch_through_autograd(language, monkeypatch, rank):
    monkeypatch.setattr(NextTokenLoss, "tokens_at_once", lambda self, device_type: 12)
    settings = {"model.lora_rank": rank, "training.batch_size": 4, "training.proximal_mu": 0.3}
    federation, state = small_federation(language | settings)
    local, clients, start = federation.system.local, federation.clients, moved(state.parameters)
    # The loop takes padded rows whole, and this model has 16 positions.
    fast, slow = (
        one.updates(start, clients, clients.everyone[:2], None)
        for one in (local, replace(local, trainer=LoopTrainer(federation.system.model)))
    )
    assert isinstance(local.trainer, LanguageTrainer) and fast.norm() > 0.01
    torch.testing.assert_close(fast, slow, rtol=1e-3, atol=1e-5)


def test_dp_sgd_clips_each_row_and_noises_their_sum(language):
    federation, state = small_federation(language | {"privacy.mechanism": "dp-sgd", "privacy.clip_norm": 1.5})
    local, start = federation.system.local, moved(state.parameters)
    records = federation.clients.dealt(np.arange(6), np.arange(7))
    each = local.gradient_step.updates(start, records, records.everyone, None)[:5]
    norms = each.norm(dim=1, keepdim=True)
    assert norms.min() < 1.5 < norms.max()
    batch = Batch(*records.gather(records.rows[None]), records.rows[None] < 5, torch.tensor([4]))

    def summed(noise):
        privacy = replace(local.privacy, noise_multiplier=noise)
        return 4 * (local.trainer.descend(start, [batch], 1.0, privacy, Rng(CPU, 1)) - start)[0]

    torch.testing.assert_close(summed(0.0), (each * (1.5 / norms).clamp(max=1)).sum(0), rtol=1e-3, atol=1e-5)
    assert (summed(2.0) - summed(0.0)).std() == pytest.approx(3.0, rel=0.15)


def test_many_models_in_one_pass_give_each_ones_own_losses(language):
    federation, state = small_federation(language)
    model, models, rows = federation.system.model, moved(state.parameters, 3), federation.clients.features[:5]
    together, apart = (LanguageTrainer(one).outputs(models, rows) for one in (model, replace(model, vmaps=False)))
    assert model.vmaps and together.std(0).min() > 0.01
    torch.testing.assert_close(together, apart)


@given(st.lists(st.integers(1, 9), min_size=1, max_size=300), st.sampled_from([None, 1]))
def test_passes_hold_every_token_once_and_fit(lengths, most_rows):
    module = NextTokenLoss(torch.nn.Identity(), 2**19)
    tokens = torch.where(torch.arange(9) < torch.tensor(lengths)[:, None], 1, PADDING)
    passes = list(module.passes(tokens, most_rows))
    assert sorted(torch.cat([places for places, _ in passes]).tolist()) == list(range(len(lengths)))
    assert sum(int((part == 1).sum()) for _, part in passes) == sum(lengths)
    assert all(part.numel() <= 32 and len(part) <= (most_rows or 32) for _, part in passes)


def test_lora_trains_its_adapters_alone_and_shares_the_frozen_weights(language):
    lora, full = (small_subject(language | {"model.lora_rank": rank}).inputs for rank in (4, 0))
    assert lora.model.size == 4 * (16 + 48) and lora.facts["frozen_parameters"] == full.model.size
    frozen = {tensor.data_ptr() for tensor in lora.model.module.parameters() if not tensor.requires_grad}
    assert frozen < {tensor.data_ptr() for tensor in lora.model.sharing(torch.zeros(lora.model.size)).parameters()}


def test_another_architecture_needs_no_settings(language, tmp_path):
    from transformers import LlamaConfig

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    kind = save_model(tmp_path, LlamaConfig(vocab_size=len(VOCABULARY), attention_dropout=0.5, **sizes))
    federation, state = small_federation(language | {"model.kind": kind})
    once, again = (federation.message(0, 1, state.parameters, {}).vector for _ in range(2))
    assert once.any() and torch.equal(once, again)


@pytest.mark.parametrize("mechanism", ["central", "dp-sgd"])
def test_a_sound_system_is_certified_near_its_claim(audit, language, mechanism):
    settings = {"privacy.mechanism": mechanism, "model.lora_rank": 0, "audit.pairs": 200, "audit.attacks": ["aimed"]}
    result = audit(language | settings)
    assert result.verdict == "not-refuted" and 0.9 < result.epsilon_lower / result.claim.epsilon <= 1


def test_a_trainer_that_skips_the_clipping_is_refuted(audit, language, monkeypatch):
    monkeypatch.setattr("fedsemi.simulator.language_trainer.clip_factors", lambda norms, limit: torch.ones_like(norms))
    assert audit(language | {"privacy.mechanism": "dp-sgd", "audit.attacks": ["aimed"]}).verdict == "refuted"


def test_a_secret_shows_without_noise_and_stays_out_of_the_report(language, tmp_path):
    settings = language | {"canary.text": SECRET, "privacy.noise_multiplier": 0.01, "audit.trials": 40}
    result = fedsemi.run(SMALL, tmp_path, overrides=settings)
    attacks = ["semi", "loss-diff", "loss-ratio"]
    expected = [(at, name) for at in (1, 2) for name in attacks] + [(1, "aimed"), (2, "aimed")]
    assert [(row.round, row.attack) for row in result.rows] == expected
    assert all(row.auc > 0.8 for row in result.rows[:6])
    assert result.training.perplexity == result.rows[-1].perplexity < result.training.initial_perplexity
    assert result.to_frame()["perplexity"].notna().all()
    page = (tmp_path / "report.html").read_text()
    assert "In its loss alone, the sentence shows about equally in rounds 1, 2" in page and "model perplexity" in page
    faint = [row.model_copy(update={"auc": 0.6, "auc_interval": (0.5, 0.7)}) for row in result.rows[:3]]
    assert "shows most in round 2" in secret_sentence(result.model_copy(update={"rows": faint + result.rows[3:]}))
    assert not any(SECRET in (tmp_path / name).read_text() for name in ("report.html", "result.json", "rounds.csv"))
    fedsemi.run(SMALL, tmp_path, overrides=settings | {"report.show_data": True})
    assert f"<q>{SECRET}</q>" in (tmp_path / "report.html").read_text()


def test_heavy_noise_hides_a_secret_record(audit, language, capsys):
    from fedsemi.report.terminal import print_result

    settings = {"privacy.mechanism": "dp-sgd", "privacy.noise_multiplier": 30, "privacy.clip_norm": 0.01}
    result = audit(language | settings | {"canary.text": SECRET, "audit.rounds": [1], "audit.trials": 20})
    print_result(result)
    assert result.verdict == "not-refuted" and "these trials cannot tell" in " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"data.language_column": "mesage"}, "Did you mean 'message'"),
        ({"data.language_column": "user"}, "is the text"),
        ({"data.language_column": None}, "column of text"),
        ({"model.kind": "mlp"}, "needs a language model"),
        ({"model.kind": "hf:./nowhere"}, "no folder"),
        ({"model.kind": "hf:"}, "name a model"),
        ({"model.kind": f"hf:{Path(__file__).parent}"}, "cannot be loaded"),
        ({"data.alpha": 0.1}, "text has none"),
        ({"canary.kind": "mislabelled"}, "not for a language model"),
        ({"canary.kind": "text"}, "needs a sentence"),
        ({"canary.text": " "}, "is blank"),
        ({"canary.text": "w1 " * 16}, "more than the 15 tokens"),
        ({"canary.text": SECRET, "canary.client": 0}, "Keep one"),
        ({"sweep": {"canary.text": ["w1", "w2"]}}, "report.show_data"),
    ],
)
def test_bad_settings_are_named(language, settings, message):
    with pytest.raises(InputError, match=message):
        fedsemi.check(SMALL, overrides=language | settings)


def test_an_encoder_and_a_folder_without_its_tokeniser_are_refused(language, tmp_path):
    from transformers import BertConfig

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    encoder = save_model(tmp_path / "bert", BertConfig(vocab_size=len(VOCABULARY), **sizes))
    with pytest.raises(InputError, match="reads the words that it is to predict"):
        small_subject(language | {"model.kind": encoder})
    bare = save_model(tmp_path / "bare")
    for path in (tmp_path / "bare").glob("tokenizer*"):
        path.unlink()
    with pytest.raises(InputError, match="its tokeniser"):
        small_subject(language | {"model.kind": bare})


def test_long_texts_are_cut_with_a_note(language):
    split = small_subject(language | {"model.max_tokens": 3}).inputs.split
    assert split.labels.max() == 3 and "cut to their first 3 tokens" in split.notes[-1].text


def test_prose_may_hold_line_breaks_and_commas_but_no_open_quote_or_blank(tmp_path):
    path, texts = tmp_path / "texts.csv", ['Dear Sir,\nyes, "gladly", then.', "Total", "1,500"]
    data = Data(source=path.name, language_column="text", client_column="who")
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([("who", "text"), *(("a", text) for text in texts)])
    assert load_dataset(data, tmp_path, 0).texts == texts
    for content, message in (
        ('a,"open\na,next\nb,"last"\n', "takes in the rows"),
        ("a,one\nb,\n", "row 3.*is no text"),
    ):
        path.write_text(f"who,text\n{content}")
        with pytest.raises(InputError, match=message):
            load_dataset(data, tmp_path, 0)


@pytest.mark.slow
def test_the_lora_example_certifies_nearly_all_of_its_claim(tmp_path):
    result = fedsemi.run("language/lora", tmp_path)
    assert result.verdict == "not-refuted" and result.epsilon_lower >= 0.97 * result.claim.epsilon
    assert result.training.perplexity < result.training.initial_perplexity
