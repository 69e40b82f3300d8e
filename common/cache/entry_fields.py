"""Where an entry's fields are, and the few that are read on the host.

An entry is: the token's word | top_k × int32 ids | top_k × float16 log-probabilities | the codec's bytes
"""

import numpy as np

from dflash_pipeline.common.tokens import WORD, Tokens

IDS_START = WORD.itemsize
ID_BYTES = 4
LOGPROB_BYTES = 2


def logprobs_start(top_k: int) -> int:
    return IDS_START + ID_BYTES * top_k


def features_start(top_k: int) -> int:
    return logprobs_start(top_k) + LOGPROB_BYTES * top_k


def tokens_of(entries: np.ndarray) -> Tokens:
    return Tokens.from_words(entries[:, :IDS_START].copy().view(WORD)[:, 0])


def first_choices(entries: np.ndarray) -> np.ndarray:
    """The target's likeliest token after each."""
    return entries[:, IDS_START : IDS_START + ID_BYTES].copy().view("<i4")[:, 0]


def blank_out(entries: np.ndarray) -> None:
    """Leaves only the tokens' ids, none of them supervised. That is how a sample is set aside."""
    ids = tokens_of(entries).ids
    entries[:] = 0
    entries[:, :IDS_START] = ids.astype(WORD)[:, None].view(np.uint8)
