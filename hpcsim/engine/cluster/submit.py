"""`hpcsim submit`: from a job on a login node to a chain of batch jobs."""

from hpcsim.engine import horovod
from hpcsim.engine.cluster import slurm
from hpcsim.engine.cluster.site import Site
from hpcsim.engine.errors import UserError
from hpcsim.engine.runs import jobfile
from hpcsim.engine.runs.plan import check_disk
from hpcsim.engine.runs.run import STAGES, Run


def _dry_run(run: Run, site: Site) -> list[str]:
    """The scripts get a job file of their own, so that the folder's job and report stand until they run."""
    run.refuse_stale(
        "A dry run discards nothing: leave out --dry-run and add --redo, or give --out another folder."
    )
    if not (run.folder / "job.toml").exists():
        run.adopt(redo=False)
    jobfile.write_job(run.folder / "dry-run.toml", run.job)
    return [str(slurm.write_script(run.folder, "dry-run.toml", site, stage)) for stage in STAGES]


def submit(run: Run, site: Site, *, dry_run: bool, redo: bool) -> list[str]:
    """Write every stage's script and submit those that have work left. Returns lines for the user."""
    slurm.check_path(run.folder)
    slurm.refuse_if_queued(run.folder)
    if site.train.tasks > 1 and not dry_run and not horovod.is_built():
        raise UserError(
            f"train.tasks = {site.train.tasks} needs Horovod, which is not built for this torch. "
            "Run hpcsim build-horovod, or give the train stage one task."
        )
    if not dry_run:
        check_disk(run)
    with run.claimed():
        if dry_run:
            return _dry_run(run, site)
        run.adopt(redo=redo, fetch=True)  # compute nodes have no network
        scripts = {stage: slurm.write_script(run.folder, "job.toml", site, stage) for stage in STAGES}
        left = [stage for stage in STAGES if stage == "report" or not run.is_finished(stage)]
        jobs = slurm.submit_chain(run.folder, [scripts[stage] for stage in left])
    slurm.release(jobs[left[0]])
    return [f"{stage}: SLURM job {job}" for stage, job in jobs.items()]
