"""The commands that serve a drafter."""

import json
import os
import shlex
from pathlib import Path

from dflash_pipeline.common.printable import printable

from .config import DrafterConfig

PLAIN_BYTES = set(range(ord(" "), ord("~") + 1)) - set(b"'\\")


def serving_commands(config: DrafterConfig, target: str, drafter: str) -> dict[str, str]:
    """By engine."""
    return {
        "vLLM": _vllm(config, target, drafter),
        "SGLang": _sglang(config, target, drafter),
        "llama.cpp": _llama_cpp(config, target, drafter),
    }


def _vllm(config: DrafterConfig, target: str, drafter: str) -> str:
    speculative = {"method": config.engine_method, "model": drafter, "num_speculative_tokens": config.draft_tokens}
    return f"vllm serve {quote(target)} --speculative-config {quote(json.dumps(speculative))}"


def _sglang(config: DrafterConfig, target: str, drafter: str) -> str:
    return (
        f"python -m sglang.launch_server --model-path {quote(target)} "
        f"--speculative-algorithm {config.engine_method.upper()} --speculative-draft-model-path {quote(drafter)} "
        f"{config.sglang_block_flag} {config.block_size}"
    )


def _llama_cpp(config: DrafterConfig, target: str, drafter: str) -> str:
    folder = quote(target)
    if not Path(target).is_absolute():  # a Hub name
        folder = f'"$(hf download --quiet {quote(target)})"'
    return (
        f"python convert_hf_to_gguf.py {folder} --outfile target.gguf\n"
        f"python convert_hf_to_gguf.py {quote(drafter)} --target-model-dir {folder} --outfile drafter.gguf\n"
        f"llama-server -m target.gguf -md drafter.gguf --spec-type draft-{config.engine_method} "
        f"--spec-draft-n-max {config.draft_tokens}"
    )


def quote(word: str) -> str:
    """For a shell. A word with control characters is spelled in escapes, so that it is one line and safe to show."""
    if printable(word) == word and "\n" not in word:
        return shlex.quote(word)
    spelled = [chr(byte) if byte in PLAIN_BYTES else f"\\x{byte:02x}" for byte in os.fsencode(word)]
    return f"$'{''.join(spelled)}'"
