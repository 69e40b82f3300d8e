"""Checks that the working tree gives a commit's very results on the CPU: `make same-results REV=...`.

Both versions run the same jobs in the same folder, through the public interface. Their files must be equal byte for
byte, except for timings. This is no test in the suite, since a change may mean to alter the results.
"""

import dataclasses
import hashlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]
TIMINGS = ("seconds", "tokens_per_second", "data_wait", "speedup", "best_draft_tokens", "free_bytes")
SMALL_CACHE = {"devices": "cpu", "max_length": 256, "shard_tokens": 256, "val_fraction": 0.1}
SMALL_RUN = {"devices": "cpu", "draft_layers": 2, "block_size": 4, "pack_tokens": 128, "anchors": 16}
SMALL_RUN |= {"batch_packs": 3, "steps": 12, "save_every": 4, "head_gradient": "sparse"}
RUNS = {
    "dflash": {},
    "dflash2": {"arch": "dflash2"},
    "dspark": {"arch": "dspark"},
    "sliding": {"sliding_window": 9, "weighting": "both", "distill": 0.7, "l1": 0.3, "weight_decay": 0.1},
    "paper": {"optimizer": "adamw", "feature_scaling": False, "weighting": "decay", "head_gradient": "exact"},
    "pca": {"cache": "dense-pca"},
    "mixed": {"cache": ["dense-q2", "dense-bf16"]},
    "hybrid": {"cache": "hybrid-q8"},
    "upgraded": {"init": "dflash", "arch": "dflash2", "pick": "last"},
    "replicated": {"devices": "cpu,cpu", "arch": "dspark"},
    "sharded": {"devices": "cpu,cpu", "arch": "dflash2", "fsdp": True},
}


def make_inputs(folder):
    from support.chats import chats, write_rows
    from support.targets import make_target

    for kind in ("dense", "hybrid"):
        make_target(folder / kind, kind)
    write_rows(folder / "chats.jsonl", [*chats(60), {"prompt": "no answer"}])


def run_jobs():
    """Runs in the folder of results, with either version of the package."""
    from dflash_pipeline import api

    results = {}
    data = "../chats.jsonl"
    for kind, codec in [("hybrid", "q8"), *(("dense", codec) for codec in ("bf16", "q8", "q4", "q2", "pca"))]:
        name = f"{kind}-{codec}"
        settings = api.ExtractSettings(target=f"../{kind}", data=data, cache=name, codec=codec, **SMALL_CACHE)
        results[f"planned {name}"] = api.extract(dataclasses.replace(settings, dry_run=True, preview=2))
        results[name] = api.extract(settings)
    for name, options in RUNS.items():
        results[name] = api.train(api.TrainSettings(out=name, **{"cache": "dense-q8"} | SMALL_RUN | options))
    for temperature in (0.0, 0.8):
        decoding = {"target": "../dense", "temperature": temperature, "max_new_tokens": 12, "devices": "cpu"}
        drafters = ["dflash", "dflash2", "dspark", "sliding"]
        results[f"eval {temperature}"] = api.evaluate(api.EvalSettings(drafter=drafters, cache="dense-q8", **decoding))
        out = f"answers-{temperature}.jsonl"
        results[out] = api.regenerate(api.RegenerateSettings(data=data, out=out, limit=9, batch_size=4, **decoding))
    Path("results.json").write_text(json.dumps({name: dataclasses.asdict(result) for name, result in results.items()}))


def without_timings(value):
    if isinstance(value, dict):
        return {key: without_timings(item) for key, item in value.items() if key not in TIMINGS}
    if isinstance(value, list):
        return [without_timings(item) for item in value]
    return value


def content_of(path):
    if path.name in ("metrics.jsonl", "results.json"):
        return [without_timings(json.loads(line)) for line in path.read_text().splitlines()]
    if path.name == "config.toml":
        return tomllib.loads(path.read_text())
    return hashlib.sha256(path.read_bytes()).hexdigest()


def results_of(package_parent, folder):
    """The content of each file that the jobs write, but for the two logs that hold timings and nothing new."""
    folder.mkdir()
    environment = os.environ | {"PYTHONPATH": str(package_parent), "OMP_NUM_THREADS": "1"}
    subprocess.run([sys.executable, __file__, "--jobs"], cwd=folder, env=environment, check=True)
    files = [path for path in folder.rglob("*") if path.is_file()]
    files = [path for path in files if path.name != "report.html" and path.parent.name != "tensorboard"]
    contents = {str(path.relative_to(folder)): content_of(path) for path in files}
    shutil.rmtree(folder)
    return contents


def main(revision):
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        make_inputs(scratch)
        checkout = scratch / "before" / "dflash_pipeline"
        subprocess.run(["git", "clone", "--quiet", "--no-checkout", ROOT, checkout], check=True)
        subprocess.run(["git", "checkout", "--quiet", revision], cwd=checkout, check=True)
        (scratch / "now").mkdir()
        (scratch / "now" / "dflash_pipeline").symlink_to(ROOT.resolve())
        before = results_of(scratch / "before", scratch / "results")
        now = results_of(scratch / "now", scratch / "results")
    different = sorted(key for key in before.keys() | now.keys() if before.get(key) != now.get(key))
    print(*different, f"{len(different)} of {len(before)} files differ from those of {revision}.", sep="\n")
    sys.exit(bool(different))


if __name__ == "__main__":
    if sys.argv[1] == "--jobs":
        run_jobs()
    else:
        main(sys.argv[1])
