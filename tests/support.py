"""Tiny targets of the real classes, chat data for them, and ways to run the command."""

import json
import os
import random
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import safetensors.torch
import torch
import transformers
from click.testing import CliRunner
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

from dflash_pipeline.api import ExtractSettings, TrainSettings, extract, train
from dflash_pipeline.cli.main import main
from dflash_pipeline.common.workers.compiler import Compiler
from dflash_pipeline.common.workers.ranks import Worker
from dflash_pipeline.train.distributed.team import Team
from dflash_pipeline.train.resolve import resolve
from dflash_pipeline.train.run.metrics import read_metrics
from dflash_pipeline.train.run.trainer import Trainer

ROOT = Path(__file__).parents[1]
PEERS = ROOT / "build" / "peers"
VOCABULARY, HIDDEN = 512, 64
WORDS = "the cat sat on a mat and dog ran far with two red hats while we sang old songs under big trees".split()  # noqa: SIM905
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role + '\n' + m.content }}<|im_end|>{{ '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant{{ '\n' }}{% endif %}"
)
# Renders what SmolLM2's template does: ChatML, with a system prompt of its own when the conversation has none.
SMOLLM2 = (
    "{% if messages[0].role != 'system' %}<|im_start|>system\n"
    "You are a helpful AI assistant named SmolLM, trained by Hugging Face<|im_end|>{{ '\n' }}{% endif %}" + CHATML
)
TINY_RUN = {"draft_layers": 2, "block_size": 4, "pack_tokens": 128, "anchors": 16, "batch_packs": 3, "devices": "cpu"}


def template_source(name):
    return SMOLLM2 if name == "smollm2" else (PEERS / "trl" / "chat_templates" / f"{name}.jinja").read_text()


def sentence(rng, low=3, high=12):
    return " ".join(rng.choices(WORDS, k=rng.randint(low, high)))


def make_tokenizer(template=CHATML):
    """Byte-level BPE that, like Qwen's, merges runs of newlines."""
    backend, rng = Tokenizer(models.BPE()), random.Random(0)
    split = pre_tokenizers.Split(
        Regex(r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+"), "isolated"
    )
    backend.pre_tokenizer = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False, use_regex=False)])
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=400, initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False
    )
    backend.train_from_iterator([f"user\nassistant\n\n{sentence(rng)}\nsystem" for _ in range(300)], trainer)
    backend.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    backend.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|im_end|>", pad_token="<|endoftext|>", chat_template=template
    )


def make_target(folder, kind="dense", seed=0, template=CHATML, **changes):
    tokenizer = make_tokenizer(template)
    shape = {"vocab_size": VOCABULARY, "hidden_size": HIDDEN, "intermediate_size": 128, "num_hidden_layers": 6}
    shape |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "initializer_range": 0.1}
    shape |= {"eos_token_id": tokenizer.eos_token_id, "bos_token_id": None, "max_position_embeddings": 65536} | changes
    torch.manual_seed(seed)
    if kind == "hybrid":
        linear = {"linear_key_head_dim": 32, "linear_value_head_dim": 32, "linear_num_key_heads": 2}
        rope = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25, "mrope_section": [1, 1, 0]}
        text = shape | linear | {"linear_num_value_heads": 4, "rope_parameters": rope}
        vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": HIDDEN}
        config = transformers.Qwen3_5Config(text_config=text, vision_config=vision)
        model = transformers.Qwen3_5ForConditionalGeneration(config)
        for name, weight in model.named_parameters():
            if name.endswith("A_log"):  # a slow decay, so that a leak between samples would show
                weight.data.fill_(-3)
    else:
        config = {
            "dense": lambda: transformers.Qwen3Config(**shape),
            "moe": lambda: transformers.Qwen3MoeConfig(
                **shape, num_experts=4, num_experts_per_tok=4, moe_intermediate_size=32
            ),
            "llama": lambda: transformers.LlamaConfig(**shape, tie_word_embeddings=True),
            "sliding": lambda: transformers.MistralConfig(**shape, sliding_window=12),
        }[kind]()
        model = transformers.AutoModelForCausalLM.from_config(config)
    model.bfloat16().save_pretrained(folder, max_shard_size="300KB")
    tokenizer.save_pretrained(folder)
    return Path(folder)


def load_target(folder, device="cpu", dtype=torch.float32):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(device).requires_grad_(False)


def solo_features(model, input_ids, layers):
    """The plain twin of extraction: one sample, and transformers' own list of hidden states."""
    out = model(input_ids[None].to(model.device), output_hidden_states=True)
    return torch.cat([out.hidden_states[layer + 1][0] for layer in layers], 1).float().cpu(), out.logits[
        0
    ].float().cpu()


def chat(*texts):
    return {"messages": [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]}


def chats(count, seed=0, longest=30):
    rng = random.Random(seed)
    return [chat(*(sentence(rng, 4, (10, longest)[n % 2]) for n in range(rng.choice([2, 2, 4])))) for _ in range(count)]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_rows(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def extract_to(cache, target, data, **options):
    options = {"devices": "cpu", "max_length": 256, "shard_tokens": 256, "val_fraction": 0.1} | options
    return extract(ExtractSettings(target=target, data=data, cache=cache, **options))


def extract_command(cache, target, data):
    sizes = ["--max-length", 256, "--shard-tokens", 256, "--val-fraction", 0.1]
    return ["extract", "--target", target, "--data", data, "--cache", cache, *sizes]


def train_to(out, cache, **options):
    return train(TrainSettings(cache=cache, out=out, **TINY_RUN | options))


def train_command(out, cache, **options):
    flags = [part for name, value in (TINY_RUN | options).items() for part in (f"--{name.replace('_', '-')}", value)]
    return ["train", "--cache", cache, "--out", out, *(part for part in flags if part is not True)]


def make_trainer(cache, backend=None, device="cpu", **options):
    """Its weights are random throughout, so that parts which start as no change count too."""
    job = resolve(TrainSettings(cache=cache, out="unused", **TINY_RUN | options))
    compiler = Compiler(backend) if backend else Compiler.for_device(torch.device(device), job.settings.precision)
    trainer = Trainer(job, Team(Worker(0, 1, [device]), stall_timeout=600), compiler)
    generator = torch.Generator().manual_seed(0)
    for name, master in trainer.optimizer.masters.items():
        master.copy_(0.1 * torch.randn(master.shape, generator=generator) + name.endswith(("norm.weight", "kernel")))
    trainer.ranks.publish(trainer.optimizer.masters)
    return trainer


def step_gradients(trainer, packs=3):
    with trainer.reader.ahead(trainer.share(trainer.job.packs, 0, packs), False, lambda: None) as next_pack:
        totals = trainer.accumulate(next_pack, packs, backward=True)
    gradients = {name: gradient.cpu() / totals.weight for name, gradient in trainer.ranks.collect().items()}
    return gradients | {"loss": torch.tensor(totals.mean_loss)}


def dflash(*arguments):
    """Runs the command in this process. An exception that would be a traceback is raised."""
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def start(*arguments, launcher=(), script=None, program=None, **options):
    program = [program] if program else ["-m", "dflash_pipeline"]
    if script:
        program = ["-c", f"{script}\nfrom dflash_pipeline.cli.main import main; main()"]
    command = [sys.executable, *launcher, *program, *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)


def finish(process, code=0, timeout=300):
    try:
        out, err = process.communicate(timeout=timeout)
    finally:
        process.kill()
    assert process.returncode == code, err
    return out + err


def two_nodes(*arguments, **options):
    """Runs the command under two torchrun agents that meet on loopback."""
    meeting = ["--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    launchers = [["-m", "torch.distributed.run", *meeting, f"--node-rank={node}"] for node in range(2)]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1), "OMP_NUM_THREADS": "1"}
    nodes = [start(*arguments, launcher=launcher, env=environment, **options) for launcher in launchers]
    return [finish(node) for node in nodes]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until(condition, process=None, timeout=240):
    deadline = time.monotonic() + timeout
    while not condition():
        assert process is None or process.poll() is None, process.communicate()[1]
        assert time.monotonic() < deadline
        time.sleep(0.01)


def workers_of(process):
    return psutil.Process(process.pid).children(recursive=True)


def wait_until_gone(processes):
    def gone(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(lambda: all(map(gone, processes)), timeout=30)


def files_of(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def flip_bit(path, at=None):
    data = bytearray(path.read_bytes())
    data[len(data) // 3 if at is None else at] ^= 4
    path.write_bytes(data)


def steps_logged(run):
    return max((row["step"] for row in read_metrics(run)), default=0)


def last_tensors(run):
    """Everything in the newest checkpoint: masters and optimizer state."""
    folder = sorted((run / "checkpoints").glob("step-*[0-9]"))[-1]
    return {key: t for path in folder.glob("*.safetensors") for key, t in safetensors.torch.load_file(path).items()}


def relative_error(found, expected):
    return float((found.double() - expected.double()).norm() / expected.double().norm())


def assert_same_weights(run, other, tolerance=0):
    """With no tolerance, bit for bit, and the optimizer's state too."""
    ours, theirs = last_tensors(run), last_tensors(other)
    assert ours.keys() == theirs.keys()
    for key in ours:
        if not tolerance:
            assert ours[key].equal(theirs[key]), key
        elif key.startswith("weight/"):
            assert relative_error(ours[key], theirs[key]) < tolerance, key
