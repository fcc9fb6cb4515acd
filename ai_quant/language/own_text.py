"""Have the float model write text of many kinds, so that a fit needs none from the user, and is not narrowed by it."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from ai_quant.algorithms.products import reproducible, runs, share
from ai_quant.base.progress import track
from ai_quant.data.sources.synthetic.signals import token_ids
from ai_quant.language.batched import LAYER, BatchedGraph, Product, packed
from ai_quant.language.batched_decoder import BatchedDecoder
from ai_quant.language.documents import Document
from ai_quant.language.model import Tokens
from ai_quant.language.resuming import Journals
from ai_quant.language.tokenizer import Tokenizer
from ai_quant.litert.model.constants import Constant
from ai_quant.litert.model.graph import Op
from ai_quant.litert.ops.decoder import Decoder

LENGTH = 128  # of a passage; longer ones would be fewer, and so of fewer kinds
_MOST_AT_ONCE = 96  # passages; more take memory, and no longer speed up the matrix products
_SHARE = 0.45  # of the memory budget, for the caches, and as much for the packed weights
_PROMPT_TOKENS = 768  # about those of all openings and requests
_RUN = 512  # tokens whose odds are summed up together
_SAMPLED_VALUES = 1 << 18  # logits that one thread takes at a time, within its cache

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


def write_passages(
    batched: BatchedDecoder, tokenizer: Tokenizer | None, tokens: int, memory: int, journals: Journals | None = None
) -> list[Tokens]:
    """Return passages of about so many tokens in all, sampled from the model's own predictions.

    The layers run in int8, which is several times quicker and writes as well. Less memory only makes it slower.
    """
    decoder = batched.model.decoder
    length = min(LENGTH, decoder.context)
    random = np.random.default_rng(0)
    count = max(tokens // length, 1)
    prompts = list(itertools.islice(_prompts(tokenizer, decoder.vocabulary, length, random), count))
    journal = journals and journals.open("text", prompts, length)
    if journal and (saved := journal.load("text")):
        return list(saved["passages"])
    at_once = int(np.clip(_SHARE * memory // batched.cache_bytes(length), 1, _MOST_AT_ONCE))
    at_once = math.ceil(count / math.ceil(count / at_once))  # so that the rounds are equally full
    draws = random.random((count, length))
    with reproducible():  # the cores share each product by strips already, so the threads of BLAS would only spin
        quick = replace(batched, program=_in_int8(batched.program, at_once, int(_SHARE * memory)))
        passages = np.concatenate([_continue(quick, prompts[own], draws[own]) for own in runs(0, count, at_once)])
    if journal and journal.is_due(passages.nbytes):
        journal.save("text", {"passages": passages})
    return list(passages)


def _in_int8(program: BatchedGraph, height: int, memory: int) -> BatchedGraph:
    """Return the program with int8 layers. Those that the memory does not hold are packed anew for each token."""

    def anew(weights: Constant, rows: np.ndarray) -> np.ndarray:
        return packed(weights, True, height)(rows)

    products: dict[Op, Product] = {}
    for op in program.ops:
        if op.kind == LAYER:
            weights = program.weights(op)
            memory -= 2 * weights.size
            products[op] = packed(weights, True, height) if memory >= 0 else partial(anew, weights)
    return program.with_products(products)


def joined_prompts(tokenizer: Tokenizer | None, decoder: Decoder) -> list[Tokens]:
    """Return all the prompts as a few passages: text of many kinds that takes no time to write."""
    length = min(LENGTH, decoder.context)
    prompts = _prompts(tokenizer, decoder.vocabulary, length, np.random.default_rng(0))
    tokens = np.fromiter(itertools.chain.from_iterable(prompts), np.int32, _PROMPT_TOKENS)
    return [tokens[start : start + length] for start in range(0, len(tokens), length)]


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


def _continue(batched: BatchedDecoder, prompts: list[list[int]], draws: np.ndarray) -> Tokens:
    """Return the prompts as rows, each continued with a token for each of its random draws."""
    passages = np.zeros(draws.shape, np.int32)
    for row, prompt in zip(passages, prompts, strict=True):
        row[: len(prompt)] = prompt
    prompt_lengths = np.array([len(prompt) for prompt in prompts])
    length = draws.shape[1]
    caches = batched.empty_caches(len(prompts), length)
    for position in track(range(length - 1), "writing text", "token"):
        # Attention reads only as much of each cache as a passage of the length so far would have.
        so_far = position + 2
        shapes = {i: own.shape[1:] for i, own in batched.empty_caches(0, so_far).items()}
        filled = {i: own[(slice(None), *map(slice, shapes[i]))] for i, own in caches.items()}
        logits = batched.step(filled, passages[:, position], position, so_far)
        is_free = prompt_lengths <= position + 1
        passages[is_free, position + 1] = sample_tokens(logits, draws[:, position])[is_free]
    return passages


def sample_tokens(logits: np.ndarray, draws: np.ndarray) -> Tokens:
    """Return a token for each row of logits, by its draw from 0 to 1. It finds a run of tokens, then one in it."""
    tokens = np.zeros(len(logits), np.int32)
    starts = np.arange(0, logits.shape[1], _RUN)

    def sample(rows: slice) -> None:
        odds = logits[rows] - logits[rows].max(1, keepdims=True)
        totals = np.cumsum(np.add.reduceat(np.exp(odds, out=odds), starts, 1), 1, np.float64)
        for number, (own, total, draw) in enumerate(zip(odds, totals, draws[rows], strict=True), rows.start):
            goal = draw * total[-1]
            run = int(np.argmax(total > goal))
            within = np.cumsum(own[starts[run] : starts[run] + _RUN], dtype=np.float64)
            tokens[number] = starts[run] + np.argmax(within >= min(within[-1] - (total[run] - goal), within[-1]))

    share(sample, runs(0, len(logits), max(_SAMPLED_VALUES // logits.shape[1], 1)))
    return tokens
