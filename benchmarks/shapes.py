"""The real models' shapes, and ragged data for them."""

import json
import re
import time
from pathlib import Path

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, models

MEDIAN_LENGTH = 1200
SIGMA = 0.8  # of the lengths' logarithm
MAX_LENGTH = 4096
PROMPT_SHARE = 0.15
KINDS_OF_KERNEL = {  # by their names on Hopper
    "float8 products": "^nvjet_sm90_q",
    "other products": "^nvjet_sm90_[^q]|gemm|^_product_tile",
    "attention": "^triton_tem|flash_fwd|^chunk_|^_(output|query_gradient|key_gradient)_tile",
}


def target_config(name: str, layers: int | None = None) -> transformers.PretrainedConfig:
    if name == "qwen3-8b":
        return transformers.Qwen3Config(
            hidden_size=4096, intermediate_size=12288, num_hidden_layers=layers or 36, num_attention_heads=32,
            num_key_value_heads=8, head_dim=128, vocab_size=151936,
        )  # fmt: skip
    if name == "qwen3.6-27b":
        rope = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25, "mrope_section": [11, 11, 10]}
        return transformers.Qwen3_5TextConfig(
            hidden_size=5120, intermediate_size=17408, num_hidden_layers=layers or 64, num_attention_heads=24,
            num_key_value_heads=4, head_dim=256, vocab_size=248320, linear_num_key_heads=16, linear_num_value_heads=48,
            linear_key_head_dim=128, linear_value_head_dim=128, rope_parameters=rope,
        )  # fmt: skip
    if name == "smollm2":
        return transformers.LlamaConfig(
            hidden_size=576, intermediate_size=1536, num_hidden_layers=layers or 30, num_attention_heads=9,
            num_key_value_heads=3, vocab_size=49152, tie_word_embeddings=True, max_position_embeddings=8192,
        )  # fmt: skip
    return transformers.Qwen3Config(  # "tiny": to try a benchmark out, or where the target does not matter
        hidden_size=64, intermediate_size=128, num_hidden_layers=layers or 8, num_attention_heads=4,
        num_key_value_heads=2, head_dim=16, vocab_size=1024,
    )  # fmt: skip


def save_weightless_target(config: transformers.PretrainedConfig, folder: Path) -> None:
    config.save_pretrained(folder)
    backend = Tokenizer(models.WordLevel({"?": 0}, unk_token="?"))
    template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template).save_pretrained(folder)


def ragged_lengths(count: int) -> np.ndarray:
    return np.random.default_rng(0).lognormal(np.log(MEDIAN_LENGTH), SIGMA, count).clip(16, MAX_LENGTH).astype(int)


def write_random_samples(path: Path, lengths: np.ndarray, vocabulary: int) -> None:
    rng = np.random.default_rng(0)
    with path.open("w") as file:
        for length in lengths:
            mask = (np.arange(length) >= PROMPT_SHARE * length).astype(int)
            row = {"input_ids": rng.integers(vocabulary // 2, size=length).tolist(), "loss_mask": mask.tolist()}
            file.write(json.dumps(row) + "\n")


def default_device() -> torch.device:
    return torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


def clock() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def seconds_for(work, calls: int = 10) -> float:
    """The mean time of a call, after one that is not counted."""
    work()
    began = clock()
    for _ in range(calls):
        work()
    return (clock() - began) / calls


def peak_gib() -> float | None:
    return torch.cuda.max_memory_allocated() / 2**30 if torch.cuda.is_available() else None


def report(**figures: object) -> None:
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "cpu"
    rounded = {name: round(value, 4) if isinstance(value, float) else value for name, value in figures.items()}
    print(json.dumps(rounded | {"device": device}), flush=True)


def print_profile(work, calls: int = 10, rows: int = 40) -> None:
    """The kernels that take the most time in a call. A rested card runs faster, so as many calls go before."""
    schedule = torch.profiler.schedule(wait=0, warmup=1, active=1)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA], schedule=schedule) as profile:
        for measured in (False, True):
            for _ in range(calls):
                work()
            clock()
            if not measured:
                profile.step()
    kernels = [(e.self_device_time_total / calls / 1000, e.count // calls, e.key) for e in profile.key_averages()]
    print(f"{sum(kernel[0] for kernel in kernels):8.2f} ms in all kernels")
    for kind, pattern in KINDS_OF_KERNEL.items():
        print(f"{sum(kernel[0] for kernel in kernels if re.search(pattern, kernel[2])):8.2f} ms of them in {kind}")
    for milliseconds, count, name in sorted(kernels, reverse=True)[:rows]:
        print(f"{milliseconds:8.2f} ms {count:5} × {name[:100]}", flush=True)
