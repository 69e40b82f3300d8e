"""Text in the target's chat template. The reader has the template, and turns it back into messages."""

from dflash_pipeline.common.data.columns import Columns
from dflash_pipeline.common.data.conversation import Rendered
from dflash_pipeline.common.data.values import as_text


def read(columns: Columns) -> Rendered | None:
    if "text" not in columns:
        return None
    return Rendered(as_text(columns["text"]))
