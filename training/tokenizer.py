"""The byte-level BPE tokenizer and its chat template."""

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

VOCAB_SIZE = 1024
END_TOKEN, MASK_TOKEN = "<|end|>", "<|MASK|>"
# The end and mask tokens avoid id 0, which servers use as padding and may read as "unset".
SPECIAL_TOKENS = ["<|system|>", "<|user|>", "<|assistant|>", "<|tool|>", END_TOKEN, MASK_TOKEN]
END_ID, MASK_ID = SPECIAL_TOKENS.index(END_TOKEN), SPECIAL_TOKENS.index(MASK_TOKEN)
KIMI_MARKERS = [
    "<think>",
    "</think>",
    "<|tool_calls_section_begin|>",
    "<|tool_calls_section_end|>",
    "<|tool_call_begin|>",
    "<|tool_call_argument_begin|>",
    "<|tool_call_end|>",
]
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "<|{{ message['role'] }}|>{{ message['content'] or '' }}<|end|>"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


def train_tokenizer(texts: list[str]) -> PreTrainedTokenizerFast:
    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bpe.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB_SIZE - len(KIMI_MARKERS),
        special_tokens=SPECIAL_TOKENS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    bpe.train_from_iterator(texts, trainer)
    # Not special, so that they survive decoding and reach SGLang's output parsers.
    bpe.add_tokens([AddedToken(text, special=False, normalized=False) for text in KIMI_MARKERS])
    return PreTrainedTokenizerFast(
        tokenizer_object=bpe,
        eos_token=END_TOKEN,
        pad_token=END_TOKEN,
        mask_token=MASK_TOKEN,
        chat_template=CHAT_TEMPLATE,
        clean_up_tokenization_spaces=False,
    )


def encode(tokenizer: PreTrainedTokenizerFast, texts: list[str]) -> list[list[int]]:
    return [encoding.ids for encoding in tokenizer.backend_tokenizer.encode_batch(texts)]


def encode_chat_prompts(
    tokenizer: PreTrainedTokenizerFast, prompts: list[str], system: str | None = None
) -> list[list[int]]:
    """Encodes each prompt as a user turn, up to the point where the assistant starts."""
    opening = [{"role": "system", "content": system}] if system else []
    chats = [[*opening, {"role": "user", "content": prompt}] for prompt in prompts]
    texts = tokenizer.apply_chat_template(chats, tokenize=False, add_generation_prompt=True)
    return encode(tokenizer, [str(text) for text in texts])
