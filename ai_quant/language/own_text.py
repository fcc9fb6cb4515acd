"""Have the float model write text of many kinds, so that a fit needs none from the user, and is not narrowed by it."""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from ai_quant.algorithms.products import reproducible
from ai_quant.base.progress import track
from ai_quant.data.sources.synthetic.signals import token_ids
from ai_quant.language.batched_decoder import BatchedDecoder
from ai_quant.language.batched_ops import softmax
from ai_quant.language.documents import Document
from ai_quant.language.model import Tokens
from ai_quant.language.tokenizer import Tokenizer

LENGTH = 128  # of a passage; longer ones would be fewer, and so of fewer kinds
_MOST_AT_ONCE = 64  # passages; more take memory, and no longer speed up the matrix products
_CACHE_SHARE = 0.4  # of the memory budget

# The starts of documents. The model goes on from each, and from each again with other random choices.
_OPENINGS = (
    "The history of",
    "Once upon a time,",
    "import os\nimport sys\n\n\ndef",
    "WASHINGTON (AP) -",
    "In this paper, we",
    "Ingredients:\n",
    "Theorem 1. Let",
    "Dear",
    "Terms and conditions\n\n1.",
    '"I don\'t know," she said.',
    "The patient was",
    "#include <stdio.h>\n",
    "Frequently asked questions\n\nQ:",
    "The city lies on",
    "Last weekend I",
    "The company reported",
    "## Installation\n",
    "Problem: A train",
    "In the second half of the match,",
    "The species is found in",
    '{"name": "',
    "The court held that",
    "Philosophers have long",
    "La vida de",
    "Review: this",
    "Chapter 3\n\n",
    "The album was released in",
    "<!DOCTYPE html>\n",
    "Electrons in a",
    "Die Geschichte der",
    "| Year | Name |",
    "Section 2. Each member shall",
    "He was born in",
    "Step 1:",
    "SELECT",
    "Le gouvernement a",
)
_REQUESTS = (
    "Explain how vaccines work.",
    "Write a Python function that merges two sorted lists.",
    "Write a poem about the sea.",
    "What is 17 times 23? Show your steps.",
    "Plan a weekend in Rome.",
    "Write an email that asks for a day off.",
    "Summarize the causes of the First World War.",
    "I feel stressed at work. What can I do?",
    "Tell me a story about a robot.",
    "Compare renting and buying a home.",
    "Translate into French: where is the station?",
    "Hi! What can you do?",
)


def write_passages(batched: BatchedDecoder, tokenizer: Tokenizer | None, tokens: int, memory: int) -> list[Tokens]:
    """Return passages of about so many tokens in all, sampled from the model's own predictions."""
    decoder = batched.model.decoder
    length = min(LENGTH, decoder.context)
    random = np.random.default_rng(0)
    count = max(tokens // length, 1)
    at_once = int(np.clip(_CACHE_SHARE * memory // batched.cache_bytes(length), 1, _MOST_AT_ONCE))
    at_once = math.ceil(count / math.ceil(count / at_once))  # so that the rounds are equally full
    prompts = list(itertools.islice(_prompts(tokenizer, decoder.vocabulary, length, random), count))
    passages: list[Tokens] = []
    with reproducible():  # the cores share each product by strips already, so the threads of BLAS would only spin
        for first in range(0, count, at_once):
            passages += list(_continue(batched, prompts[first : first + at_once], length, random))
    return passages


def _prompts(
    tokenizer: Tokenizer | None, vocabulary: int, length: int, random: "np.random.Generator"
) -> Iterator[list[int]]:
    """Yield prompts without end: three openings for each request, or without a tokenizer one common token."""
    if tokenizer is None:
        while True:
            yield token_ids(random, (1,), vocabulary).tolist()
    openings = itertools.cycle(_OPENINGS)
    for request in itertools.cycle(_REQUESTS):
        documents: list[Document] = [[{"role": "user", "content": request}], *itertools.islice(openings, 3)]
        for document in documents:
            tokens = tokenizer.tokens(document, awaits_reply=True)
            if isinstance(document, str) and random.random() < 0.5:
                tokens = tokens[len(tokenizer.start) :]  # as for text that is cut from the middle of a document
            yield [token for token in tokens if token < vocabulary][: length // 2] or [0]


def _continue(batched: BatchedDecoder, prompts: list[list[int]], length: int, random: "np.random.Generator") -> Tokens:
    """Return the prompts, each continued to `length` tokens, as rows."""
    passages = np.zeros((len(prompts), length), np.int32)
    for row, prompt in zip(passages, prompts, strict=True):
        row[: len(prompt)] = prompt
    prompt_lengths = np.array([len(prompt) for prompt in prompts])
    caches = batched.empty_caches(len(prompts), length)
    for position in track(range(length - 1), "writing text", "token"):
        logits = batched.step(caches, passages[:, position], position, length)
        is_free = prompt_lengths <= position + 1
        passages[is_free, position + 1] = sample_tokens(softmax(logits), random)[is_free]
    return passages


def sample_tokens(probabilities: np.ndarray, random: "np.random.Generator") -> Tokens:
    """Draw one token from each row of probabilities."""
    totals = np.cumsum(probabilities, 1, np.float64)
    return np.argmax(totals >= random.random((len(totals), 1)) * totals[:, -1:], 1).astype(np.int32)
