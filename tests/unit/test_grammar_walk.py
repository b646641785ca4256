"""The masks of a draft tree, from SGLang's own xgrammar backend."""

import gc
import random
import weakref
from types import SimpleNamespace

import pytest
import torch

from sglang_ddtree.compat import release
from sglang_ddtree.patches import grammar_walk
from tests.support import models
from tests.support.cases import random_parents

pytestmark = pytest.mark.skipif(release.IS_1_0, reason="this release's own walk is used")
NODES = 33


@pytest.fixture
def walked(resolve):
    from sglang.srt.constrained.xgrammar_backend import XGrammarGrammarBackend
    from transformers import AutoTokenizer

    from sglang_ddtree.speculation.host_tree import HostTree

    resolve("")
    tokenizer = AutoTokenizer.from_pretrained(models.TARGET)
    vocab = len(tokenizer)
    grammar = XGrammarGrammarBackend(tokenizer, vocab_size=vocab).dispatch_regex("[ab]{2,3}")
    choices = [*tokenizer.convert_tokens_to_ids(list("abc")), tokenizer.eos_token_id, vocab + 40]

    def tree(seed):
        rng = random.Random(seed)
        parts = [random_parents(NODES, rng)], [rng.choices(choices, (4, 4, 1, 2, 1), k=NODES)]
        return HostTree(*map(torch.tensor, parts)).resolve()

    return SimpleNamespace(grammar=grammar, vocab=vocab, tree=tree)


def test_our_walk_gives_the_masks_of_sglangs(walked):
    from sglang.srt.speculative import spec_utils

    theirs = getattr(spec_utils.traverse_tree, "__wrapped__", spec_utils.traverse_tree)
    assert theirs.__code__.co_filename == spec_utils.__file__
    filled = 0
    for seed in range(20):
        tree = [part[0] for part in walked.tree(seed)]
        masks = [walked.grammar.allocate_vocab_mask(walked.vocab, NODES, "cpu") for _ in range(2)]
        for walk, own in zip((theirs, grammar_walk.fill_masks), masks, strict=True):
            walk(*tree, walked.grammar, own, vocab_size=walked.vocab)
        assert torch.equal(*masks)
        filled += int((masks[0] != -1).any(1).sum())
    assert filled > 100


def test_a_steps_masks_are_freed_without_the_garbage_collector(walked):
    from sglang.srt.speculative import spec_utils

    grammar_walk.apply()
    gc.disable()
    try:
        masks, _ = spec_utils.generate_token_bitmask([walked], *walked.tree(0), walked.vocab)
        storage = weakref.ref(masks.untyped_storage())
        assert storage() is not None
        del masks
        assert storage() is None
    finally:
        gc.enable()
