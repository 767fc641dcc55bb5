"""Attention's memory, and its calls of the kernels, on long rows and wide trees."""

from contextlib import nullcontext

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from lm_assets.models.batching.batches import lay_out
from lm_assets.models.kernels import attention_spans
from lm_assets.models.kernels.attention import packed_attention
from lm_assets_tests.models.test_packed_forward import CPU, segments
from lm_assets_tests.models.test_prefix_trees import after_one_prompt, random_tree
from lm_assets_tests.simulated_gpu import H100, T4, simulated
from lm_assets_tests.simulated_gpu.flash import FlashAttention
from lm_assets_tests.simulated_gpu.placement import Place, setting


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    """A piece is long from 64 tokens on, so that the tests are quick."""
    for name, value in {"_LONG": 64 * 64, "_TILE_QUERIES": 48, "_MOST_KEYS": 64}.items():
        monkeypatch.setattr(attention_spans, name, value)


class Attending:
    def __init__(self, rows, device="cuda", dtype=torch.float16, value_width=8):
        batch = lay_out(rows, True, torch.device(device), tree=True)
        self.boundaries = batch.inputs["boundaries"]
        self.paths = batch.real.cpu().split([len(row.ids) for row in rows])
        chance, tokens = torch.Generator().manual_seed(0), batch.inputs["input_ids"].numel()
        shapes = (4, tokens, 8), (2, tokens, 8), (2, tokens, value_width)
        self.parts = [torch.randn(1, *s, generator=chance).to(device, dtype).requires_grad_() for s in shapes]

    def __call__(self, **options):
        return packed_attention(None, *self.parts, None, boundaries=self.boundaries, **options)[0][0]

    def assert_right(self, tolerance, window=None):
        """Against torch's attention on each whole sequence, in float64."""
        exact, expected = [part.detach().cpu().double().requires_grad_() for part in self.parts], []
        for path in self.paths:
            seen = torch.ones(len(path), len(path), dtype=torch.bool).tril().triu(1 - (window or len(path)))
            parts = (part[:, :, path] for part in exact)
            expected.append(scaled_dot_product_attention(*parts, seen, enable_gqa=True)[0].transpose(0, 1))
        outputs = self(sliding_window=window).cpu().double()[torch.cat(self.paths)], torch.cat(expected)
        found, wanted = (
            [output, *torch.autograd.grad(output.sin().sum(), parts)]
            for output, parts in zip(outputs, (self.parts, exact), strict=True)
        )
        for ours, right in zip(found, wanted, strict=True):
            assert (ours.cpu() - right).norm() < tolerance * right.norm()


@pytest.mark.parametrize("window", [None, 30])
@pytest.mark.parametrize("card", [None, H100, T4], ids=["CPU", "H100", "T4"])
def test_spans_and_tiles_give_torchs_output_and_gradients(card, window):
    trees = after_one_prompt(200, [1, 70, 9, 3, 20]), random_tree(1, 8, 120)
    for rows in (segments((20, 1), (230, 1), (7, 1), (64, 1)), *trees):
        with simulated(card) if card else nullcontext():
            attend = Attending(rows) if card else Attending(rows, CPU, torch.float32)
            attend.assert_right(0.005 if card else 1e-5, window)


def peak_bytes(card, rows, options=None, **settings):
    """With no card, the CPU's code runs, and all that it allocates is counted as pinned memory."""
    with simulated(card or H100) as gpu:
        attend, memory = (
            Attending(rows, "cuda" if card else CPU, **settings),
            gpu.memory if card else gpu.pinned,
        )
        memory.reset_peak()
        before = memory.used
        with nullcontext() if card else setting("destination", Place.PINNED):
            attend(**options or {}).sum().backward()
        return memory.peak - before


@pytest.mark.parametrize("card", [None, H100, T4], ids=["CPU", "H100", "T4"])
def test_many_branches_take_little_more_memory_than_a_few(card):
    few, many = (peak_bytes(card, after_one_prompt(400, [2] * count)) for count in (4, 32))
    assert many < 1.5 * few


@pytest.mark.parametrize(
    ("card", "options", "settings"),
    [
        (T4, {"sliding_window": 100}, {}),
        (H100, {"softcap": 50.0}, {}),
        (H100, {"sliding_window": 100}, {}),
        (None, {"sliding_window": 100}, {"dtype": torch.float32}),
        (None, {"dropout": 0.1}, {"dtype": torch.float32}),
        (None, {}, {"dtype": torch.float32, "value_width": 16}),
        (None, {"sliding_window": 100}, {"dtype": torch.bfloat16}),
        (None, {}, {"dtype": torch.bfloat16}),
    ],
)
def test_twice_the_length_takes_twice_the_memory(card, options, settings):
    short, long = (peak_bytes(card, segments((length, 1)), options, **settings) for length in (640, 1280))
    assert long < 2.2 * short


def test_long_branches_on_a_longer_trunk_take_no_mask_of_their_size():
    short, long = (peak_bytes(T4, after_one_prompt(3 * size, [size] * 2)) for size in (128, 256))
    assert long < 2.2 * short


def test_dropout_drops_the_same_weights_in_the_backward_pass():
    """The output is linear in the values, so with the same weights its gradient gives it back."""
    attend = Attending(segments((200, 1)), CPU, torch.float64)
    total = attend(dropout=0.5).sum()
    state = torch.get_rng_state()
    (gradient,) = torch.autograd.grad(total, attend.parts[2])
    assert (gradient * attend.parts[2]).sum().item() == pytest.approx(total.item())
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("lengths", "calls"),
    [
        ([10, 12, 300, 14, 16], [[10, 12], [14, 16], [300]]),
        ([100, 90, 110, 84], [[100, 90, 110, 84]]),
    ],
)
def test_a_long_piece_among_short_ones_has_the_gpu_to_itself(lengths, calls):
    rows = segments(*[(length, 1) for length in lengths])
    for number, row in enumerate(rows):
        row.ids[0] = number  # A tree keeps them in this order.
    with simulated(H100) as gpu:
        attend = Attending(rows)
        waited = len(gpu.waits)
        attend().sum().backward()
    assert sorted(queries for queries, _ in gpu.flash_calls) == calls
    assert len(gpu.waits) == waited


@pytest.mark.parametrize("rows", [segments((40, 1)), after_one_prompt(40, [2] * 9)], ids=["row", "tree"])
def test_an_error_in_the_backward_pass_leaves_deterministic_mode_off(monkeypatch, rows):
    def fail(*_, **__):
        raise torch.OutOfMemoryError(f"deterministic: {torch.are_deterministic_algorithms_enabled()}")

    monkeypatch.setattr(FlashAttention, "backward", fail)
    with simulated(H100), pytest.raises(torch.OutOfMemoryError, match="deterministic: True") as still_held:
        (total := Attending(rows)().sum()).backward()
    assert still_held and total.grad_fn and not torch.are_deterministic_algorithms_enabled()
