"""Pages for people, filled from the Jinja files in this folder."""

from pathlib import Path
from typing import Any

import jinja2


def render(template: str, **values: Any) -> bytes:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=template.endswith(".html.jinja"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    return environment.get_template(template).render(values).encode(errors="replace") + b"\n"
