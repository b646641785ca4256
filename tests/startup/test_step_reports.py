"""A request that asks for its trees must not make its batch wait for the GPU."""

from types import SimpleNamespace

import torch

from sglang_ddtree import ops
from sglang_ddtree.compat.cpu import environment

_READS = {"tolist", "item", "numpy", "cpu", "__int__", "__float__", "__bool__", "__index__"}


class _Calls(torch.overrides.TorchFunctionMode):
    names = set()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.names.add(function.__name__)
        return function(*args, **kwargs or {})


def test_reporting_a_step_reads_no_value(resolve):
    environment.prepare()  # which `resolve` undoes
    from sglang_ddtree.speculation.step_reports import report_steps

    tree = ops.build_tree(torch.randn(1, 3, 9), torch.tensor([1]), 4)
    accepted = ops.accept_tree(tree, tree.tokens)
    params = SimpleNamespace(custom_params={"ddtree_steps": True})
    request = SimpleNamespace(sampling_params=params, origin_input_ids=[1], customized_info=None)
    with _Calls() as calls:
        report_steps([request], torch.tensor([1]), tree, accepted)
    assert "__getitem__" in calls.names and not calls.names & _READS
