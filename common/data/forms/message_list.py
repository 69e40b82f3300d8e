"""A list of messages, as OpenAI and ShareGPT write it."""

from dflash_pipeline.common.data.columns import MESSAGES, Columns
from dflash_pipeline.common.data.conversation import Conversation
from dflash_pipeline.common.data.messages import conversation_of, parse_message
from dflash_pipeline.common.data.values import as_list


def read(columns: Columns) -> Conversation | None:
    for name in MESSAGES:
        if name in columns:
            messages = [parse_message(item) for item in as_list(columns[name], name)]
            return conversation_of(messages, columns)
    return None
