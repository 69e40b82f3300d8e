"""llama.cpp serves an export with the acceptance that `dflash eval` measures. docs/development.md has the set-up."""

import os
import shlex
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import httpx
import pytest

from dflash_pipeline.api import EvalSettings, FeatureCache, evaluate, export
from dflash_pipeline.cli.demo import TARGET
from dflash_pipeline.common.data.resolve import load_template
from dflash_pipeline.common.target.hub import model_folder
from dflash_pipeline.train.evaluate.prompts import held_out_prompts
from support.processes import free_port, wait_until

NEW_TOKENS = 128
pytestmark = pytest.mark.skipif("LLAMA_CPP" not in os.environ, reason="set LLAMA_CPP to a built checkout to opt in")


def test_the_printed_commands_serve_the_demos_drafter(tmp_path):
    source = Path(os.environ["LLAMA_CPP"])
    demo = Path(os.environ.get("DFLASH_DEMO", "dflash-demo"))
    port = free_port()
    commands = export(demo / "run", tmp_path / "drafter").commands["llama.cpp"]
    commands = commands.replace(f'"$(hf download --quiet {TARGET})"', str(model_folder(TARGET, weights=True)))
    *conversions, (_, *serving) = map(shlex.split, commands.splitlines())
    for _, script, *arguments in conversions:
        subprocess.run([sys.executable, source / script, *arguments], cwd=tmp_path, check=True)
    options = {"cache": demo / "cache", "max_new_tokens": NEW_TOKENS, "devices": "cpu"}
    settings = EvalSettings(drafter=[tmp_path / "drafter"], target=TARGET, **options)
    client = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=300)
    gained = 0
    passes = 0

    def up():
        with suppress(httpx.TransportError):
            return client.get("/health").is_success

    command = [source / "build/bin/llama-server", *serving, "--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen(command, cwd=tmp_path) as server:
        try:
            wait_until(up, server)
            for prompt in held_out_prompts(FeatureCache.open(settings.cache), load_template(settings), 0, None):
                request = {"prompt": prompt.ids, "n_predict": NEW_TOKENS, "temperature": 0, "cache_prompt": False}
                timings = client.post("/completion", json=request).json()["timings"]
                gained += timings["predicted_n"] - 1  # the first token comes from the prompt's pass
                passes += timings["predicted_n"] - 1 - timings["draft_n_accepted"]
        finally:
            server.kill()
    expected = evaluate(settings).acceptance_length
    print(f"llama.cpp {gained / passes:.3f}, dflash eval {expected:.3f}")
    assert expected > 1.5 and gained / passes == pytest.approx(expected, rel=0.03)
