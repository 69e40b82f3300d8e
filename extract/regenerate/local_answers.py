"""Answers from the target loaded in this process, a batch at a time."""

import json
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, GenerationConfig
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from dflash_pipeline.common.console import say
from dflash_pipeline.common.data.conversation import THINK, Conversation, Message, parse_message
from dflash_pipeline.common.data.template import ChatTemplate
from dflash_pipeline.common.errors import RowError, UserError
from dflash_pipeline.common.target.weights import load_model, stop_tokens, varying_lengths
from dflash_pipeline.extract.settings import RegenerateSettings

ATTENTION = "grouped_decoding"
TOOL_CALL = re.compile(r"\s*<tool_call>\s*(.*?)\s*</tool_call>", re.DOTALL)
FUNCTION = re.compile(r"<function=([^>]+)>(.*)</function>", re.DOTALL)
PARAMETER = re.compile(r"<parameter=([^>]+)>\n?(.*?)\n?</parameter>", re.DOTALL)


class LocalAnswers:
    def __init__(self, settings: RegenerateSettings, template: ChatTemplate, devices: Sequence[str]) -> None:
        self.template, self.batch_size = template, settings.batch_size
        self.model = load_model(settings.target, devices)
        if self.model.config._attn_implementation == "sdpa":
            self.model.set_attn_implementation(ATTENTION)
        self.stops = stop_tokens(self.model, template.end_token)
        sampling = {"do_sample": True, "temperature": settings.temperature, "top_p": settings.top_p, "top_k": 0}
        # A new config, so that no penalty or cut-off from the model's own applies unasked.
        self.model.generation_config = GenerationConfig(
            max_new_tokens=settings.max_new_tokens,
            eos_token_id=self.stops or None,
            pad_token_id=self.stops[0] if self.stops else 0,
            **sampling if settings.temperature else {},
        )

    def __call__(self, questions: list[Conversation]) -> list[Message | RowError]:
        answers: dict[int, Message | RowError] = {}
        prompts = {}
        for number, question in enumerate(questions):
            try:
                text = self.template.render(question.messages, question.tools, prompt=True)
                prompts[number] = text, self.template.encode(text)
                if len(prompts[number][1]) >= self.model.config.max_position_embeddings:
                    raise RowError("the prompt is longer than the target's context")
            except RowError as error:
                answers[number] = error
        waiting = sorted(set(prompts) - set(answers), key=lambda number: -len(prompts[number][1]))
        while batch := waiting[: self.batch_size]:
            try:
                generated = self._generate([prompts[number][1] for number in batch])
            except torch.OutOfMemoryError:
                if len(batch) == 1:
                    raise UserError("Out of GPU memory on a single prompt. Raise --gpus-per-target.") from None
                self.batch_size = len(batch) // 2
                say(f"Out of GPU memory: going on with batches of {self.batch_size}.")
                continue
            for number, ids in zip(batch, generated):
                end = next((at for at, token in enumerate(ids) if token in self.stops), None)
                text = self.template.decode(ids[:end])
                answers[number] = parse_answer(prompts[number][0], text, end is None, bool(questions[number].tools))
            waiting = waiting[len(batch) :]
        return [answers[number] for number in range(len(questions))]

    def _generate(self, prompts: list[list[int]]) -> list[list[int]]:
        width, device = max(map(len, prompts)), self.model.device
        ids = torch.tensor([[self.model.generation_config.pad_token_id] * (width - len(p)) + p for p in prompts])
        mask = torch.arange(width) >= torch.tensor([[width - len(prompt)] for prompt in prompts])
        with varying_lengths():
            return self.model.generate(input_ids=ids.to(device), attention_mask=mask.to(device))[:, width:].tolist()


def _attention(module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, **options: Any) -> tuple[Tensor, Any]:
    """With padding, transformers copies the whole decoding cache for each query head at every step. For one new
    token, the heads that share their keys can instead be the queries of one head.
    """
    if q.shape[2] > 1:
        return sdpa_attention_forward(module, q, k, v, mask, **options)
    grouped = q.reshape(len(q), k.shape[1], -1, q.shape[3])
    out = F.scaled_dot_product_attention(grouped, k, v, mask, scale=options.get("scaling"))
    return out.reshape(len(q), 1, q.shape[1], -1), None


AttentionInterface.register(ATTENTION, _attention)
AttentionMaskInterface.register(ATTENTION, sdpa_mask)


def parse_answer(prompt: str, text: str, cut_off: bool, has_tools: bool) -> Message:
    """Raw generated text as a message, with its reasoning and tool calls apart."""
    opened = THINK + "\n" if prompt.rstrip().endswith(THINK) else ""
    message = parse_message({"role": "assistant", "content": opened + text, "finish_reason": cut_off and "length"})
    first = TOOL_CALL.search(message.content)
    if not has_tools or not first or TOOL_CALL.sub("", message.content[first.start() :]).strip():
        return message
    try:
        calls = [_tool_call(body) for body in TOOL_CALL.findall(message.content)]
        structured = parse_message({"role": "assistant", "tool_calls": calls})
    except (ValueError, RowError):  # a malformed call stays the text that the target wrote
        return message
    return replace(message, content=message.content[: first.start()], tool_calls=structured.tool_calls)


def _tool_call(body: str) -> Any:
    """Qwen3 writes a call as JSON, and Qwen3.5 as tags."""
    if tagged := FUNCTION.fullmatch(body):
        return {"name": tagged[1], "arguments": dict(PARAMETER.findall(tagged[2]))}
    return json.loads(body)
