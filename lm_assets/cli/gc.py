"""`lm-assets gc`."""

from lm_assets.assets.kinds import trained_assets
from lm_assets.backends.slurm.standing import job_states
from lm_assets.cli.terminal import say
from lm_assets.errors import UserError
from lm_assets.registry.opening import open_project
from lm_assets.registry.references import is_prefix
from lm_assets.registry.variants import forget_variant, set_variants
from lm_assets.reports.wanted import wanted_fingerprints
from lm_assets.store.activity import activity, begun
from lm_assets.store.garbage import collect
from lm_assets.store.runs import UnfinishedRun, unfinished_runs


def run(delete: bool, abandon: list[str], abandon_after: int | None) -> None:
    store, models = open_project(), trained_assets()
    variants = set_variants(store)
    let_go = [name for name in abandon if name in variants]
    starts = tuple(start.lower() for start in abandon if start not in variants)
    jobs = {key: job for key, job in job_states(store).items() if job.state != "stopped"}
    unfinished = {*jobs, *(run.fingerprint for run in unfinished_runs(store, models))} if starts else ()
    for start in starts:
        if sum(is_prefix(start, fingerprint) for fingerprint in unfinished) != 1:
            raise UserError(
                f"--abandon: `{start}` does not name one unfinished run; give a variant's name, or at least "
                "6 digits of a fingerprint that `lm-assets gc` lists."
            )
    builds = {key: activity(store, key) for key in {*jobs, *begun(store)}} if let_go else {}
    of_variants = {key: build for key, build in builds.items() if build and build.recipe in let_go}
    for fingerprint in [key for key in jobs if key.startswith(starts) or key in of_variants]:
        if (dropped := jobs.pop(fingerprint)).state != "finished":
            raise UserError(f"--abandon: {dropped.reason}; cancel that first, with scancel.")
    for build in (build for build in of_variants.values() if build.running):
        raise UserError(f"--abandon: `{build.recipe}` is being built; stop that first.")
    wanted = set(wanted_fingerprints(store, variants.keys() - let_go))

    def abandoned(run: UnfinishedRun) -> bool:
        # A recipe that has taken up a variant's values has taken up its run.
        of_variant = (run.record or {}).get("recipe") in let_go and run.fingerprint not in wanted
        named = of_variant or run.fingerprint.startswith(starts)
        return named or (abandon_after is not None and run.days >= abandon_after)

    needed = [need for job in jobs.values() for need in job.needs]
    collection = collect(store, wanted, models, abandoned, delete, let_go, needed)
    for fingerprint, job in jobs.items():
        say(f"Kept the run {fingerprint[:12]} and its inputs: {job.reason}.")
    for name in variants:
        if name not in let_go:
            print(f"Kept the variant `{name}`. `--abandon {name}` lets it go.")
        elif delete:
            forget_variant(store, name)
            print(f"Removed the variant `{name}`.")
    for kept in collection.unfinished:
        owner = f" of `{kept.record['recipe']}`" if kept.record else ""
        print(
            f"Kept the unfinished run {kept.fingerprint[:12]}{owner}, at step {kept.step:,}, "
            f"saved {kept.days:,.0f} days ago. `lm-assets resume {kept.fingerprint[:12]}` finishes it, "
            f"and `--abandon {kept.fingerprint[:12]}` lets it go."
        )
    for place, names in collection.edited.items():
        say(f"Kept {place}, for what was changed in it: {', '.join(names[:10])}.")
    for place, size in collection.garbage.items():
        say(f"{size / 1e6:>10,.1f} MB  {place}")
    amount = f"{len(collection.garbage):,} folders, {sum(collection.garbage.values()) / 1e6:,.1f} MB"
    if not collection.garbage:
        print("There is nothing to remove.")
    elif delete:
        print(f"Removed {amount}.")
    else:
        print(f"Nothing was removed. With `--delete`, `lm-assets gc` removes these {amount}.")
