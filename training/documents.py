"""Turns a corpus split into token sequences."""

import random
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerFast

from training.corpus import Split
from training.tokenizer import END_ID, encode, encode_chat_prompts

SYSTEM_MESSAGES = ["You are a helpful assistant.", "Complete the Python code.", "Be brief."]
SYSTEM_SHARE = 0.03  # of the exchanges, for each message


@dataclass(frozen=True)
class Document:
    tokens: list[int]
    prompt_length: int  # 0 for plain code


def encode_documents(split: Split, tokenizer: PreTrainedTokenizerFast) -> list[Document]:
    """Returns the split in random order, so that no document leans on the one before it."""
    rng = random.Random(0)
    texts = [exchange.prompt for exchange in split.exchanges]
    prompts = encode_chat_prompts(tokenizer, texts)
    for system in SYSTEM_MESSAGES:
        chosen = rng.sample(range(len(texts)), int(SYSTEM_SHARE * len(texts)) + 1)
        encoded = encode_chat_prompts(tokenizer, [texts[index] for index in chosen], system)
        for index, prompt in zip(chosen, encoded, strict=True):
            prompts[index] = prompt
    answers = encode(tokenizer, [exchange.answer for exchange in split.exchanges])
    documents = [
        Document([*prompt, *answer, END_ID], len(prompt))
        for prompt, answer in zip(prompts, answers, strict=True)
    ]
    documents += [Document(tokens, 0) for tokens in encode(tokenizer, split.plain)]
    rng.shuffle(documents)
    return documents


class TokenStream:
    """Documents laid end to end on the device, read as windows that open with a document."""

    def __init__(self, documents: list[Document], window: int, device: torch.device) -> None:
        self.tokens = torch.tensor([t for doc in documents for t in doc.tokens], device=device)
        lengths = torch.tensor([len(doc.tokens) for doc in documents], device=device)
        starts = lengths.cumsum(0) - lengths
        self.starts = starts[starts + window <= len(self.tokens)]
        self.offsets = torch.arange(window, device=device)

    def random_windows(self, count: int) -> Tensor:
        chosen = torch.randint(len(self.starts), (count,), device=self.starts.device)
        return self.tokens[self.starts[chosen].unsqueeze(1) + self.offsets]

    def first_windows(self, count: int) -> Tensor:
        window = len(self.offsets)
        count = min(count, len(self.tokens) // window)
        return self.tokens[: count * window].view(count, window)
