"""`NAME-winner`: the variant that wins the sweep NAME."""

from lm_assets.assets.sweep.sweep import Sweep, Winner
from lm_assets.errors import UserError
from lm_assets.recipe.loader import recipe_names, sweep_won_by
from lm_assets.recipe.sweeps import WINNER
from lm_assets.store.outputs import current_output, fingerprint_at, output_path
from lm_assets.store.result import Result
from lm_assets.store.store import Store


def current_winner(store: Store, ref: str) -> Winner | None:
    """The winner in the sweep's current output, even if its file has gone. None for any other name."""
    if (sweep := ref.removesuffix(WINNER)) == ref:
        return None
    gone = sweep not in recipe_names(store.project) and fingerprint_at(output_path(store, sweep, Sweep.name))
    if not (gone or sweep_won_by(store.project, ref)):
        return None
    return winner_of(sweep, current_output(store, sweep, Sweep.name))


def plain_name(store: Store, name: str) -> str:
    """For a command that reads a recipe: the variant that last won, or else the name itself."""
    winner = current_winner(store, name) if sweep_won_by(store.project, name) else None
    return winner["recipe"] if winner else name


def winner_of(sweep: str, result: Result) -> Winner:
    if not result.metrics["winner"]:
        raise UserError(f"The sweep `{sweep}` has no winner. {result.metrics['warning']}")
    return result.metrics["winner"]
