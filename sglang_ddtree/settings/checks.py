"""The conflicts that are no single feature of SGLang's: before and after it resolves its flags."""

from collections.abc import Collection, Iterator
from typing import Any

from sglang.srt.environ import envs

from sglang_ddtree.compat import release
from sglang_ddtree.compat.resolution import verify_backend_of
from sglang_ddtree.names import ALGORITHM, BACKEND, BUDGET_FLAG, COPY_FLAG, MAX_BATCH_FLAG
from sglang_ddtree.settings import features
from sglang_ddtree.settings.options import Options
from sglang_ddtree.settings.refusals import Conflict, Part

# The others build masks as wide as the context, or verify ragged batches.
_VERIFIED = ("EAGLE", "EAGLE3", "DFLASH", "STANDALONE", ALGORITHM)
_GOVERNED = (ALGORITHM, "DFLASH", "EAGLE3", "EAGLE", "NEXTN")
_SHARDED = (ALGORITHM, "DFLASH")
_BACKEND_FIELDS = [
    f"{kind}attention_backend" for kind in ("", "prefill_", "decode_", "speculative_draft_")
]
_LARGEST_PAGE = 512  # two must fit one launch of a repair


def as_given(args: Any, options: Options, in_use: Collection[Part]) -> Iterator[Conflict]:
    yield from features.conflicts(args, in_use)
    if Part.TREES in in_use:
        yield from (Conflict((Part.TREES,), *found) for found in _against_trees(args, options))
    if Part.GOVERNOR in in_use:
        yield from (Conflict((Part.GOVERNOR,), *found) for found in _ungovernable(args, options))
    if Part.DEFRAG in in_use:
        yield from (Conflict((Part.DEFRAG,), *found) for found in _against_defrag(in_use))
    if Part.SHARDS in in_use:
        yield from (Conflict((Part.SHARDS,), *found) for found in _against_shards(args))


def _against_trees(args: Any, options: Options) -> Iterator[tuple[str, str]]:
    from sglang_ddtree.ops.tree import MAX_BUDGET

    if args.grammar_backend == "outlines":
        yield "--grammar-backend outlines, which cannot roll back", "Use xgrammar"
    if not 1 <= (budget := args.speculative_num_draft_tokens - 1) <= MAX_BUDGET:
        yield f"a budget of {budget}", f"Set {BUDGET_FLAG} from 1 to {MAX_BUDGET}"
    if not args.speculative_draft_model_path and not options.copy:
        what = f"running without a drafter and with {COPY_FLAG} off"
        yield what, "Name a DFlash one with --speculative-draft-model-path"


def _ungovernable(args: Any, options: Options) -> Iterator[tuple[str, str]]:
    if options.governor_max_batch < 1:
        yield f"{MAX_BATCH_FLAG} {options.governor_max_batch}", "Allow at least one request"
    if ((algorithm := args.speculative_algorithm) or "").upper() not in _GOVERNED:
        named = f"--speculative-algorithm {algorithm}"
        what = named if algorithm else "a server without --speculative-algorithm"
        yield what, f"Use one of {', '.join(_GOVERNED)}"


def _against_defrag(in_use: Collection[Part]) -> Iterator[tuple[str, str]]:
    core = envs.SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND
    if core.is_set() and core.get() != "python":
        yield f"the {core.get()} radix core, which cannot move slots", f"Unset {core.name}"
    if Part.ATTENTION not in in_use:
        yield "other attention backends", f"Use --attention-backend {BACKEND}"


def _against_shards(args: Any) -> Iterator[tuple[str, str]]:
    if args.tp_size % args.dcp_size:
        yield f"groups of {args.dcp_size} among {args.tp_size} ranks", "Use a divisor of --tp-size"
    if (algorithm := args.speculative_algorithm) and algorithm.upper() not in _SHARDED:
        yield f"--speculative-algorithm {algorithm}", f"Use {' or '.join(_SHARDED)}"
    for field in _BACKEND_FIELDS:
        if (backend := getattr(args, field)) not in (None, BACKEND):
            yield f"{features.flag_of(field)} {backend}", f"Use {BACKEND} throughout"


def as_resolved(args: Any, in_use: Collection[Part]) -> Iterator[Conflict]:
    """After SGLang has resolved aliases such as NEXTN, and chosen its defaults."""

    def conflict(parts: tuple[Part, ...], what: str, remedy: str) -> Iterator[Conflict]:
        if refusing := tuple(part for part in parts if part in in_use):
            yield Conflict(refusing, what, remedy)

    if Part.ATTENTION in in_use and (algorithm := args.speculative_algorithm) is not None:
        yield from features.conflicts(args, {Part.ATTENTION})
        if algorithm not in _VERIFIED:
            remedy = f"Use one of {', '.join(_VERIFIED)}"
            yield Conflict((Part.ATTENTION,), f"--speculative-algorithm {algorithm}", remedy)
    # SGLang turns the ring on by itself, for windowed drafters on some backends.
    if release.setting(args, "speculative_dflash_draft_kv_ring"):
        ring = "a ring of draft KV", "Set SGLANG_ENABLE_DFLASH_DRAFT_KV_RING=0"
        yield from conflict((Part.TREES, Part.GOVERNOR, Part.DEFRAG), *ring)
    if (backend := verify_backend_of(args)) != BACKEND:
        yield from conflict(
            (Part.TREES, Part.GOVERNOR),
            f"verifying on the {backend} backend, which reads no tree mask and has one width",
            f"Use --attention-backend {BACKEND}, with {ALGORITHM} or an MLA, Llama or Qwen model",
        )
    drafts_trees = Part.TREES in in_use and args.speculative_draft_model_path
    if drafts_trees and args.speculative_dflash_block_size < 2:
        remedy = "Set --speculative-dflash-block-size above 1"
        yield Conflict((Part.TREES,), "a block that drafts nothing", remedy)
    if Part.GOVERNOR in in_use and args.speculative_num_draft_tokens < 2:
        remedy = "Raise --speculative-num-draft-tokens"
        yield Conflict((Part.GOVERNOR,), "a drafter that drafts nothing", remedy)
    if Part.DEFRAG in in_use and args.page_size > _LARGEST_PAGE:
        remedy = f"Use at most {_LARGEST_PAGE}"
        yield Conflict((Part.DEFRAG,), f"--page-size {args.page_size}", remedy)
