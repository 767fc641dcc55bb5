"""Long attention in bf16 on a CPU, against torch's own in float64 on each whole sequence."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from lm_assets.models.batching.batches import lay_out
from lm_assets.models.kernels.attention import packed_attention
from lm_assets_tests.models.test_packed_forward import CPU, segments
from lm_assets_tests.models.test_prefix_trees import after_one_prompt, random_tree

ROWS = {
    "one": segments((513, 1)),
    "several": segments((640, 1), (3, 1), (125, 1), (300, 1)),
    "short branches": after_one_prompt(600, [1, 40, 41, 90, 7]),
    "any tree": random_tree(1, 8, 520),
}


@pytest.fixture(autouse=True, params=[True, False], ids=["AMX", "no AMX"])
def either_forward(request, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"amx_bf16": request.param})


class Attending:
    def __init__(self, rows, key_heads=2, value_width=16):
        batch = lay_out(rows, True, CPU, tree=True)
        self.boundaries, self.paths = batch.inputs["boundaries"], batch.real.split([len(r.ids) for r in rows])
        self.tokens = batch.inputs["input_ids"].numel()
        torch.manual_seed(0)
        shapes = (6, self.tokens, 16), (key_heads, self.tokens, 16), (key_heads, self.tokens, value_width)
        self.parts = [torch.randn(1, *shape).bfloat16().requires_grad_() for shape in shapes]

    def __call__(self, window=None):
        options = {"boundaries": self.boundaries, "scaling": 0.5, "sliding_window": window}
        return packed_attention(None, *self.parts, None, **options)[0][0]


def plain(parts, path, window):
    seen = torch.ones(len(path), len(path), dtype=torch.bool).tril().triu(1 - (window or len(path)))
    own = (part[:, :, path] for part in parts)
    return scaled_dot_product_attention(*own, seen, scale=0.5, enable_gqa=True)[0].transpose(0, 1)


@pytest.mark.slow
@pytest.mark.parametrize(("window", "key_heads", "value_width"), [(None, 2, 16), (5, 6, 16), (200, 1, 8)])
@pytest.mark.parametrize("rows", ROWS)
def test_it_gives_torchs_output_and_gradients(rows, window, key_heads, value_width):
    attend = Attending(ROWS[rows], key_heads, value_width)
    exact = [part.detach().double().requires_grad_() for part in attend.parts]
    expected = torch.cat([plain(exact, path, window) for path in attend.paths])
    mixed, gradient = attend(window)[torch.cat(attend.paths)], torch.randn(expected.shape).bfloat16()
    found = mixed, *torch.autograd.grad(mixed, attend.parts, gradient)
    wanted = expected, *torch.autograd.grad(expected, exact, gradient.double())
    for own, right in zip(found, wanted, strict=True):
        assert (own - right).norm() < 0.02 * right.norm()


@pytest.mark.parametrize("window", [None, 130])
@torch.no_grad()
def test_a_token_is_seen_only_by_those_after_it_in_its_own_sequences(window):
    attend = Attending(ROWS["short branches"] + ROWS["several"])
    attend.parts[0].zero_()  # Every weight is then the same, so none is too small to be noticed.
    for changed in (0, 255, 256, 610, 700, 1400):
        attend.parts[2].zero_()[:, :, changed] = 1
        expected = {
            position
            for path in map(torch.Tensor.tolist, attend.paths)
            if changed in path
            for position in path[path.index(changed) :][:window]
        }
        assert set(attend(window).flatten(1).any(1).nonzero().flatten().tolist()) == expected


def test_neither_scores_nor_copies_of_the_trunk_are_kept_for_the_backward_pass():
    attend, kept = Attending(ROWS["short branches"]), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor.numel()), lambda _: None):
        attend()
    assert sum(kept) == sum(part.numel() for part in attend.parts)
