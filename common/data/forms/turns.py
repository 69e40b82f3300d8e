"""A list of the user's turns without answers, as MT-Bench writes it."""

from typing import Any

from dflash_pipeline.common.data.columns import Columns
from dflash_pipeline.common.data.conversation import Conversation, Message
from dflash_pipeline.common.data.messages import conversation_of, parse_message
from dflash_pipeline.common.data.values import as_list


def read(columns: Columns) -> Conversation | None:
    if "turns" not in columns:
        return None
    return conversation_of([_message(turn) for turn in as_list(columns["turns"], "turns")], columns)


def _message(turn: Any) -> Message:
    if isinstance(turn, str):
        return Message("user", turn)
    return parse_message(turn)
