"""The prompts that `eval` decodes: from data files, or from the samples that a cache held out."""

from dataclasses import dataclass
from typing import Any

from dflash_pipeline.common.cache.entries import split_words
from dflash_pipeline.common.cache.manifest import LINE, SOURCE
from dflash_pipeline.common.cache.reader import FeatureCache
from dflash_pipeline.common.data.conversation import Conversation
from dflash_pipeline.common.data.reader import Reader
from dflash_pipeline.common.data.template import ChatTemplate
from dflash_pipeline.common.errors import RowError, UserError
from dflash_pipeline.train.settings import EvalSettings


@dataclass(frozen=True)
class Prompt:
    source: str
    line: int
    ids: list[int]


def from_data(settings: EvalSettings, template: ChatTemplate, config: Any) -> list[Prompt]:
    reader, prompts = Reader(settings, template, config.vocab_size), []
    for row in reader.rows():
        try:
            ids = template.encode(_question(reader.conversation(row), template))
            if len(ids) >= config.max_position_embeddings:
                raise RowError("the prompt is longer than the target's context")
            prompts.append(Prompt(reader.sources[row.source].name, row.line, ids))
        except RowError as error:
            reader.reject(row.source, row.line, error)
    reader.judge(len(prompts) + len(reader.rejected))
    return prompts


def _question(conversation: Conversation, template: ChatTemplate) -> str:
    """A conversation up to its last answer. Of several questions without answers, the first."""
    messages = conversation.messages
    asking = [turn for turn, message in enumerate(messages) if message.role in ("user", "tool")]
    answered = any(message.role == "assistant" for message in messages)
    return template.render(messages[: asking[-1 if answered else 0] + 1], conversation.tools, prompt=True)


def from_cache(settings: EvalSettings, template: ChatTemplate) -> list[Prompt]:
    assert settings.cache is not None
    cache, prompts = FeatureCache.open(settings.cache), {}
    if cache.manifest.fingerprints["vocabulary"] != template.fingerprints()["vocabulary"]:
        raise UserError(f"The cache {cache.url} was made with another tokenizer than {settings.target}'s.")
    for sample in range(cache.manifest.validation_samples):
        ids, mask = split_words(cache.planned_words(range(sample, sample + 1)))
        question = ids[: (~mask).nonzero()[0][-1] + 1].tolist()  # a sample ends with its last answer
        source, line = cache.index[sample, [SOURCE, LINE]].tolist()
        prompts[tuple(question)] = Prompt(cache.manifest.sources[source], line, question)
    if not (chosen := list(prompts.values())[settings.skip :][: settings.limit]):
        raise UserError(f"The cache {cache.url} has no held-out prompts to take. Give --data instead.")
    return chosen
