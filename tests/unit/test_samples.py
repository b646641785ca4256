"""What the governor makes of one step's trees."""

import math

import pytest
import torch

from sglang_ddtree.speculation.governor.costs import Load
from sglang_ddtree.speculation.governor.samples import sample_of


def test_a_request_that_copies_does_not_decide_the_gain_for_all():
    """One gets 4 tokens and one gets 1. That is worth 2 each, and not the 2.5 of their mean."""
    path = torch.tensor([[0, 1, 2, 3], [0, -1, -1, -1]])
    log_probs = torch.tensor([[0, 0, 0, 0], [0, *[-math.inf] * 3]])
    sample = sample_of((1, 4), 4, Load(2, 512), 0.01, (path, log_probs), is_sized=False)
    assert sample.promised == pytest.approx([2]) and sample.accepted == pytest.approx([2])
