"""Dynamic loss scaling, which keeps small gradients from rounding to zero in fp16."""

from lm_assets.training.checkpoint.run_state import RunState

FIRST, LEAST, MOST = 2.0**16, 1.0, 2.0**24
STEPS_TO_GROW = 200


def lower(state: RunState) -> bool:
    """Halves the scale after an overflow. False where the run has no scale, or it can go no lower."""
    if not state.loss_scale or state.loss_scale <= LEAST:
        return False
    state.loss_scale, state.steps_at_scale = state.loss_scale / 2, 0
    return True


def count_step(state: RunState) -> None:
    """Counts a step that was applied, and doubles the scale after enough of them in a row."""
    if state.loss_scale:
        state.steps_at_scale += 1
        if state.steps_at_scale >= STEPS_TO_GROW:
            state.loss_scale, state.steps_at_scale = min(state.loss_scale * 2, MOST), 0
