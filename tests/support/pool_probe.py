"""Random allocating, sharing, freeing, evicting and repairing, with every row checked throughout.

It prints what each run did as JSON.
"""

import functools
import json
import sys
from unittest import mock

import torch

from bench.lib.pool_traffic import Traffic, new_cache

SLOTS = 4096
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ROWS = [(torch.bfloat16, 24), (torch.float8_e4m3fn, 16), (torch.float16, 72)]


def stamps(tokens):
    """Each position's, from all the tokens up to it."""
    return (torch.tensor(tokens) * torch.arange(1, len(tokens) + 1) * 7919 + 1).cumsum(0)


class Machine:
    def __init__(self, page_size, seed, prevents):
        self.cache = new_cache(SLOTS, page_size, 6, 2048, DEVICE, "python")
        from sglang_ddtree.defrag import prevention
        from sglang_ddtree.defrag.repairer import Repairer
        from sglang_ddtree.defrag.report import Report

        self.buffers = [
            torch.zeros(SLOTS + page_size, 1, width, device=DEVICE).to(dtype)
            for dtype, width in ROWS
        ]
        self.repairer = Repairer(self.cache, self.buffers, Report())
        self.repairer.pool.warm_up()
        self.traffic = Traffic(self.cache, seed, (1, 200), (1, 300), self.write)
        self.page_size, self.rng, self.passes = page_size, self.traffic.rng, 0
        if prevents:
            prevention.keep_free_pages_sorted(self.traffic.allocator)
            self.traffic.wanted_lengths = functools.partial(
                prevention.reserve_whole_runs, self.cache, self.traffic.wanted_lengths
            )

    def words(self):
        return [buffer.view(torch.int64)[:, 0] for buffer in self.buffers]

    def slots_of(self, request, start, end):
        return self.traffic.table[request.kv.req_pool_idx, start:end].long()

    def write(self, request, start, end):
        stamped = stamps(request.origin_input_ids + request.output_ids)[start:end].to(DEVICE)
        for layer, words in enumerate(self.words()):
            words[self.slots_of(request, start, end)] = stamped[:, None] + layer

    def check_rows(self, slots, expected):
        for layer, words in enumerate(self.words()):
            assert (words[slots].cpu() == expected[:, None] + layer).all(), "a row changed"

    def check(self):
        owned = [self.traffic.allocator.free_pages]

        def walk(node, before):
            for child in node.children.values():
                slots, tokens = child.component_data[0].value, before + list(child.key.token_ids)
                self.check_rows(slots, stamps(tokens)[len(before) :])
                owned.append(slots[:: self.page_size] // self.page_size)
                walk(child, tokens)

        walk(self.cache.tree_core.root_node, [])
        for request in self.traffic.running:
            kv, tokens = request.kv, request.origin_input_ids + request.output_ids
            self.check_rows(self.slots_of(request, 0, kv.kv_committed_len), stamps(tokens))
            shared = self.cache.path_device_indices(request.last_node).tolist()
            assert self.slots_of(request, 0, kv.cache_protected_len).tolist() == shared
            own = self.slots_of(request, kv.cache_protected_len, kv.kv_allocated_len)
            owned.append(own[:: self.page_size] // self.page_size)
        pages = torch.cat(owned).sort().values.tolist()
        assert pages == list(range(1, SLOTS // self.page_size + 1)), "a page is lost or doubled"

    def repair(self):
        """The last request may be hidden, as a session is."""
        self.passes += 100
        known = self.traffic.running[: None if self.rng.random() < 0.7 else -1]
        self.repairer.tick(self.passes, lambda: known, is_idle=True)
        if self.repairer._repair is not None:
            self.repairer._repair.result()

    def repair_and_fail(self):
        from sglang_ddtree.ops import kv_move, slot_lists

        part = self.rng.choice([(slot_lists, "renumber"), (kv_move.KvLayers, "permute")])
        with mock.patch.object(*part, lambda *args: 1 / 0):
            self.repair()

    def evict(self):
        self.traffic.evict_to_free(self.rng.randrange(SLOTS // 8))

    def drop(self):
        if self.traffic.running:
            self.traffic.release(self.rng.choice(self.traffic.running), self.rng.random() < 0.5)

    def flush(self):
        while self.traffic.running:
            self.drop()
        self.cache.reset()
        self.traffic.allocator.clear()

    def run(self, steps):
        actions = {
            self.traffic.admit: 10,
            functools.partial(self.traffic.churn, 150): 10,
            self.repair: 20,
            self.repair_and_fail: 3,
            self.evict: 1,
            self.drop: 1,
            self.flush: 0.2,
        }
        self.traffic.churn(2 * SLOTS)
        least_free = SLOTS
        for action in self.rng.choices(list(actions), list(actions.values()), k=steps):
            action()
            self.check()
            least_free = min(least_free, self.traffic.allocator.available_size())
        return {**self.repairer.report.summary(), "least_free": least_free}

    def share_in_runs(self):
        from sglang_ddtree.defrag import layout

        survey, pool = self.repairer.pool.survey(self.traffic.running)(), self.repairer.pool
        return layout.plan(survey, pool.pages, layout.long_run(self.page_size)).share_before

    def shares(self):
        self.traffic.churn(SLOTS // 2)
        half_full = self.share_in_runs()
        self.traffic.churn(4 * SLOTS)
        churned = self.share_in_runs()
        self.repairer.tick(10**6, lambda: self.traffic.running, is_idle=True)
        while self.repairer.is_busy:
            self.repairer.tick(10**6, lambda: self.traffic.running, is_idle=True)
        self.check()
        table = self.traffic.table.tolist()
        return {
            "half full": half_full,
            "churned": churned,
            "repaired": self.share_in_runs(),
            "table": hash(tuple(map(tuple, table))),
        }


def main(seeds):
    new_cache(1, 1, 1, 1, DEVICE, "python")  # configures SGLang
    from sglang_ddtree.defrag import pool, repairer

    repairer._MOST_FAILURES, pool.MOST_MOVES = 10**6, 512  # so that a repair takes many slices
    seen = {
        "runs": [
            Machine(page_size, seed, prevents=seed % 2).run(150)
            for page_size in (1, 64)
            for seed in range(seeds)
        ],
        "shares": [Machine(1, 0, prevents).shares() for prevents in (False, False, True)],
    }
    print(json.dumps(seen))


if __name__ == "__main__":
    main(int(sys.argv[1]))
