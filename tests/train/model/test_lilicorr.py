import json
import random
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from dflash_pipeline.api import EvalSettings, evaluate, export
from dflash_pipeline.common.errors import UserError
from dflash_pipeline.train.compute.optimizer import is_matrix
from dflash_pipeline.train.model.architectures import CONFIGS, empty_drafter
from dflash_pipeline.train.model.drafter import Drafter, Scores, States
from dflash_pipeline.train.model.lilicorr import LOSS_WEIGHT
from dflash_pipeline.train.model.saved import SavedDrafter
from support.chats import write_rows
from support.commands import extract_to, train_to
from support.drafters import LAYERS, STAND_IN, edited, irregular, load
from support.lilicorr import CASES, RECORDED, SHAPE, assert_drafts_as, save_case
from support.results import assert_same_weights, last_tensors, relative_error
from support.runs import train_and_stop
from support.targets import HIDDEN, VOCABULARY
from support.trainers import first_pack, fresh_trainer

EMBEDDING = STAND_IN.get_input_embeddings().weight
# The data has few words, so these steps bring them among the candidates, without which the scorer learns nothing.
RUN = {
    "initial_outputs": "zero",
    "arch": "lilicorr",
    "steps": 12,
    "batch_packs": 1,
    "distill": 0,
    "feature_loss": 0,
    "head_gradient": "sparse",
    "lr": 0.02,
    "pick": "last",
}


@pytest.fixture(scope="module")
def trained(tmp_path_factory, cache):
    out = tmp_path_factory.mktemp("lilicorr") / "run"
    train_to(out, cache, **RUN)
    return out


@pytest.fixture(scope="module")
def usual(tmp_path_factory):
    return save_case("usual", tmp_path_factory.mktemp("lilicorr") / "usual")


def one_block(states, block):
    return states._replace(hidden=states.hidden[block][None], anchors=states.anchors[block][None])


def scores_of(logits, candidates):
    best = logits.topk(candidates)
    ones = torch.ones_like(logits[..., 0])
    return Scores(ones, ones, ones, logits.logsumexp(2), best.indices, best.values, torch.ones_like(best.values))


@pytest.mark.parametrize("case", CASES)
def test_it_scores_and_chooses_as_vllm_was_recorded_to(tmp_path, case):
    assert_drafts_as(json.loads(RECORDED.read_text())[case], case, save_case(case, tmp_path / case))


@pytest.mark.parametrize("slots", [4, 2, 1])
def test_training_predicts_the_path_that_decoding_takes(usual, slots):
    """Given that path as the true one. Blocks may be shorter than the config's."""
    drafter = load(usual)
    blocks = 12
    hidden = irregular(blocks * slots, HIDDEN, 0.3).view(blocks, slots, HIDDEN)
    states = States(hidden, irregular(blocks, HIDDEN, 1.1), torch.arange(1, blocks + 1), EMBEDDING)
    logits = STAND_IN.lm_head(hidden)
    anchor = torch.tensor(0)
    paths = torch.stack([drafter.draft(one_block(states, b), logits[b], anchor, 0).tokens for b in range(blocks)])
    scores = scores_of(logits, drafter.candidates)
    assert not paths.equal(logits.argmax(2))
    assert drafter.predict(states, paths.roll(1, 1), None, scores).tokens.equal(paths)
    if slots > 1:
        assert not drafter.predict(states, logits.argmax(2).roll(1, 1), None, scores).tokens.equal(paths)


def test_it_learns_along_the_true_path_for_as_long_as_the_candidates_hold_it(usual):
    drafter = load(usual)
    hidden = irregular(4, HIDDEN, 0.3)[None]
    states = States(hidden, irregular(3, HIDDEN, 1.1), torch.tensor([2]), EMBEDDING)
    scores = scores_of(STAND_IN.lm_head(hidden), drafter.candidates)
    scores = scores._replace(weights=torch.tensor([[4.0, 3, 2, 1]]), candidate_shares=irregular(4, 8, 0.9).abs()[None])
    candidates = scores.candidates[0]
    missing = next(token for token in range(VOCABULARY) if token not in candidates)
    previous = torch.tensor([[missing, candidates[0, 5], missing, candidates[2, 1]]])
    logprobs = scores.candidate_logits - scores.normaliser[..., None]
    steps = drafter.lilicorr(EMBEDDING[scores.candidates], logprobs, hidden, states.context[1:2])[0].log_softmax(2)
    shares = scores.candidate_shares[0]
    expected = -(4 * shares[0] @ steps[0, 0] + 3 * shares[1] @ steps[1, 5])
    torch.testing.assert_close(drafter.predict(states, previous, None, scores).extra_loss, LOSS_WEIGHT * expected)


def forking_text(rng):
    """After each fork the likeliest word has one sequel, and two others share another, which is so the likelier."""
    ids = []
    for fork in [20, 30, 40, 50] * 7:
        ids += rng.choices(
            [
                [fork, fork + 1, fork + 2, fork + 3],
                [fork, fork + 4, fork + 6, fork + 7],
                [fork, fork + 5, fork + 6, fork + 7],
            ],
            [44, 28, 28],
        )[0]
    return {"input_ids": ids, "labels": [-100, *ids[1:]]}


def test_it_learns_to_draft_further_than_each_slots_best_token_does(tmp_path, target):
    rng = random.Random(0)
    data = write_rows(tmp_path / "forks.jsonl", [forking_text(rng) for _ in range(100)])
    extract_to(tmp_path / "cache", target, data, val_fraction=0)
    options = {"draft_layers": 1, "distill": 0, "anchors": 32, "batch_packs": 1, "short_blocks": 0}
    trainer = fresh_trainer(tmp_path / "cache", arch="lilicorr", **options)
    with trainer.training_packs(range(100)) as packs:
        for step in range(80):
            trainer.step(packs, lr=0.01 * min(1, (80 - step) / 20))
        unseen = list(packs)

    def accepted():
        return torch.cat([trainer.pack_pass(pack, backward=False).accepted for pack in unseen]).float().mean()

    along_its_path = accepted()
    trainer.model.predict = partial(Drafter.predict, trainer.model)
    assert along_its_path > accepted() + 0.05 > 1.5, (along_its_path, accepted())


def test_at_the_reference_shape_it_reads_no_value_on_the_host_and_costs_what_is_forecast():
    """Tensors without storage have no values to read."""
    shape = LAYERS | {"hidden_size": 5120, "vocab_size": 248320}
    config = CONFIGS["lilicorr"].for_target(shape, **SHAPE | {"block_size": 16})
    drafter = empty_drafter(config).bfloat16()
    with torch.device("meta"):
        hidden = torch.empty(512, 15, 5120).bfloat16().requires_grad_()
        previous = torch.empty(512, 15).long()
        states = States(hidden, hidden[:, 0], previous[:, 0], torch.empty(248320, 5120).bfloat16())
        scores = scores_of(torch.empty(512, 15, 248320), drafter.candidates)
    with FlopCounterMode(display=False) as counter:
        drafter.predict(states, previous, None, scores).extra_loss.backward()
    assert all(weight.grad is not None for weight in drafter.lilicorr.parameters())
    assert counter.get_total_flops() == pytest.approx(6 * previous.numel() * config.slot_cost().weights, rel=0.05)


def test_an_upgraded_drafter_starts_with_the_same_drafts_and_doubts_the_rest(cache, run):
    trainer = fresh_trainer(cache, init=run, arch="lilicorr")
    plain = fresh_trainer(cache, init=run)
    pack = first_pack(plain)
    states = trainer.pack_pass.states(pack)
    assert states.hidden.equal(plain.pack_pass.states(pack).hidden)
    for block, logits in enumerate(trainer.pack_pass.loss.head.logits(states.hidden)):
        tokens, scores = trainer.model.draft(one_block(states, block), logits, torch.tensor(0), 0)
        assert tokens.equal(logits.argmax(1))
        ranked = scores.gather(1, logits.topk(8).indices)
        assert not ranked[:, 0].any() and ranked[:, 1:].max() < -0.5 and ranked.min() > -7


@pytest.mark.parametrize("block_size", [2, 8])
def test_fine_tuning_to_another_block_size_keeps_the_scores_of_the_slots_in_common(cache, trained, block_size):
    before = load(trained).lilicorr
    after = fresh_trainer(cache, init=trained, block_size=block_size).model.lilicorr
    slots = min(block_size, 4) - 1
    embedded = irregular(slots * 8, HIDDEN, 0.3).view(1, slots, 8, HIDDEN)
    inputs = (embedded, -torch.arange(1.0, 9).expand(1, slots, 8), embedded[:, :, 0], embedded[:, 0, 1])
    assert before.relative_slot_bias.any() and after.slot_embedding.shape[2] == block_size - 1
    assert after(*inputs).equal(before(*inputs))


def test_a_run_resumes_exactly_decodes_losslessly_and_names_the_engines_that_load_it(
    tmp_path, cache, target, data, trained
):
    train_and_stop(tmp_path / "run", cache, 9, **RUN)
    train_to(tmp_path / "run", cache, **RUN)
    assert_same_weights(tmp_path / "run", trained)
    settings = EvalSettings(drafter=[trained], target=target, data=data, limit=1, max_new_tokens=9, devices="cpu")
    assert evaluate(settings).lossless
    assert evaluate(replace(settings, temperature=1, draft_tokens=2)).acceptance_length >= 1
    commands = export(trained, tmp_path / "exported").commands
    assert list(commands) == ["vLLM", "SGLang"]
    assert '"method": "dflash"' in commands["vLLM"] and '"num_speculative_tokens": 3' in commands["vLLM"]
    assert "DFLASH" in commands["SGLang"] and commands["SGLang"].endswith("--speculative-num-draft-tokens 4")


def test_fsdp_gives_the_scorer_the_gradient_that_one_process_does(tmp_path, cache, trained, forked_workers):
    options = RUN | {"init": trained, "lr": 1e-4, "steps": 2, "batch_packs": 2}
    train_to(tmp_path / "one", cache, **options)
    train_to(tmp_path / "two", cache, devices="cpu,cpu", fsdp=True, **options)
    one = last_tensors(tmp_path / "one")
    two = last_tensors(tmp_path / "two")
    for name in (
        "lilicorr.out_head.weight",
        "lilicorr.pass_hidden_proj.weight",
        "lilicorr.rank_embedding",
        "fc.weight",
    ):
        assert one[f"momentum/{name}"].any()
        assert relative_error(two[f"momentum/{name}"], one[f"momentum/{name}"]) < 1e-3, name


def test_it_serves_as_a_basis_and_trains_on_that_cache(tmp_path, target, data, trained):
    extract_to(tmp_path / "cache", target, data, codec="learned", basis=trained)
    train_to(tmp_path / "run", tmp_path / "cache", **RUN | {"steps": 1})
    assert load(tmp_path / "run").fc.weight.shape == load(trained).fc.weight.shape


@pytest.mark.parametrize(("hidden", "width", "heads"), [(576, 256, 4), (4096, 1024, 8), (5120, 1024, 8)])
def test_the_scorer_has_the_published_size_under_large_targets(hidden, width, heads):
    config = CONFIGS["lilicorr"].for_target(LAYERS | {"hidden_size": hidden}, **SHAPE)
    assert (config.scorer_width, config.vector_size, config.scorer_heads) == (width, width, heads)


def test_muon_takes_the_scorers_matrices_but_not_its_tables_or_the_rank_features(usual):
    for name, weight in empty_drafter(SavedDrafter.open(usual).config).lilicorr.named_parameters():
        is_a_map = weight.dim() == 2 and name != "relative_slot_bias" and not name.startswith("feature_mlp")
        assert is_matrix(f"lilicorr.{name}") == is_a_map, name


def with_keys(drafter, copy, **changes):
    own = json.loads((drafter / "config.json").read_text())["dflash_config"] | changes
    return edited(drafter, copy, {"dflash_config": own})


def test_modelopts_way_of_writing_the_config_is_read(tmp_path):
    ours = save_case("unusual", tmp_path / "ours")
    keys = {"projector_type": "lilicorr", "lilicorr_enabled": True, "lilicorr_hidden_size": 0}
    theirs = with_keys(ours, tmp_path / "theirs", conv_kernel_size=None, conv_group_size=None, **keys)
    assert SavedDrafter.open(theirs).config == SavedDrafter.open(ours).config


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"lilicorr_candidate_topk": 6}, "lilicorr_candidate_topk must be one of"),
        ({"lilicorr_logit_scale": None}, "has no 'lilicorr_logit_scale'"),
        ({"lilicorr_logit_scale": -8.0}, "lilicorr_logit_scale must be positive"),
        ({"lilicorr_num_heads": 3}, "lilicorr_num_heads must divide"),
        ({"lilicorr_num_layers": 10**6}, "lilicorr_num_layers cannot exceed"),
        ({"lilicorr_enabled": False}, "lilicorr_enabled"),
        ({"conv_group_size": None}, "or neither"),
        ({"conv_kernel_size": None, "conv_group_size": None}, "attention_conv.base_kernel"),
        ({"sample_from_anchor": True}, "sample_from_anchor"),
    ],
    ids=str,
)
def test_a_config_that_engines_would_refuse_or_misread_is_refused(tmp_path, usual, changes, message):
    with pytest.raises(UserError, match=message):
        SavedDrafter.open(with_keys(usual, tmp_path / "copy", **changes))


def test_an_embedding_of_its_own_is_refused(tmp_path, usual):
    with pytest.raises(UserError, match="an embedding of its own"):
        load(edited(usual, tmp_path / "copy", tensors={"embed_tokens.weight": torch.zeros(VOCABULARY, HIDDEN)}))
