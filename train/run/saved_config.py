"""config.toml: the settings that repeat a run, in the form that --config takes."""

import tomli_w

from dflash_pipeline.common.storage.files import write_atomic

from .folder import CONFIG_FILE, may_write
from .seals import TOML_COMMENT, sealed_text
from .spec import RunSpec


def write_config(spec: RunSpec) -> None:
    path = spec.out / CONFIG_FILE
    table = {name.replace("_", "-"): value for name, value in spec.options.items()}
    if may_write(path):
        write_atomic(path, [sealed_text(tomli_w.dumps({"train": table}).encode(errors="replace"), TOML_COMMENT)])
