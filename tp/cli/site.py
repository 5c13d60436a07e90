"""`tp profiles` and `tp doctor`: the cluster, as tp sees it."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from tp.cli.terminal import cell, json_option, print_json, print_table
from tp.cluster.check import Check
from tp.cluster.detect import TO_DO, ask_sinfo, starter_profiles
from tp.cluster.profiles import find_profile, profile_names, read_site
from tp.errors import InputError, JobError
from tp.lab.lab import Lab
from tp.launch.doctor import check_sandbox, check_site, sandbox_users


def _lab_if_any() -> Lab | None:
    try:
        return Lab.find()
    except InputError:
        return None


@click.group(invoke_without_command=True)
@json_option
@click.pass_context
def profiles(context: click.Context, as_json: bool) -> None:
    """List the hardware profiles. Use one as --profile NAME:COUNT, where COUNT is the devices in all."""
    if context.invoked_subcommand:
        return
    root = lab.root if (lab := _lab_if_any()) else None
    rows = [_describe(name, root) for name in profile_names(root)]
    if as_json:
        print_json(rows)
        return
    keys = ("name", "device", "devices_per_node", "partition", "time", "description")
    print_table(["NAME", "DEVICE", "A NODE", "PARTITION", "TIME", ""], ([row.get(key) for key in keys] for row in rows))


def _describe(name: str, lab: Path | None) -> dict[str, Any]:
    try:
        site, paths = read_site(name, lab)
    except InputError as error:
        return {"name": name, "description": str(error), "error": str(error)}
    shape = {"devices_per_node": None} if site.scheduler == "local" else {}
    return {"name": name, "path": paths[0], **site.model_dump(exclude={"config"}), **shape}


@profiles.command()
@click.option("--to", "folder", type=click.Path(path_type=Path), help="Where to write; by default the lab's profiles/.")
@click.option("--dry-run", is_flag=True, help="Print the profiles and write nothing.")
def detect(folder: Path | None, dry_run: bool) -> None:
    """Write starter profiles for this cluster, from sinfo. Existing files are left alone."""
    found = starter_profiles(ask_sinfo())
    if not found:
        raise JobError("sinfo shows no partition that is up; ask the cluster's administrators")
    for name, text in found.items():
        if dry_run:
            click.echo(f"# {name}.yaml\n{text}")
            continue
        file = (folder or Lab.find().root / "profiles") / f"{name}.yaml"
        if file.exists() or file.with_suffix(".yml").exists():
            click.echo(f"kept   {file}")
            continue
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text, encoding="utf-8")
        click.echo(f"wrote  {file}")
        for line in text.splitlines():
            if line.startswith(TO_DO):
                click.echo(f"       to do: {line.removeprefix(TO_DO)}")
    if not dry_run:
        click.echo(f"Add your account if the site needs one, then try `tp doctor --profile {next(iter(found))}`.")


@click.command()
@click.option(
    "--profile",
    metavar="NAME[:COUNT]",
    help="Also run a short job that tries the devices, the network and the engines.",
)
@click.option("--time", default=None, help="That job's time limit; by default 20 minutes.")
@click.option("--partition", help="Its partition, instead of the profile's.")
@click.option("--account", help="Its account, instead of the profile's.")
@json_option
def doctor(profile: str | None, as_json: bool, **flags: str | None) -> None:
    """Check Slurm, the run folder and the installed engines."""
    given = {name: value for name, value in flags.items() if value is not None}
    if given and profile is None:
        raise InputError(f"--{next(iter(given))} is for the test job; add --profile")
    lab = _lab_if_any()
    local = profile is not None and find_profile(profile, Lab.find().root).local
    checks = list(check_site(lab.runs if lab else None, with_slurm=not local))
    if profile is None:  # or else the nodes try it
        checks.append(check_sandbox(lab))
    if not as_json:
        _print(checks)
    if profile is not None:
        checks += (on_nodes := _try_nodes(profile, given))
        if not as_json:
            _print(on_nodes)
    if as_json:
        print_json([asdict(check) for check in checks])
    if failed := [check.name for check in checks if check.result == "failed"]:
        raise JobError(f"failed: {', '.join(failed)}")


def _try_nodes(profile: str, flags: dict[str, str]) -> list[Check]:
    from tp.cli.live import wait_for_run
    from tp.launch.selftest import start_selftest
    from tp.node.checks import node_checks

    lab = Lab.find()
    run = start_selftest(lab, find_profile(profile, lab.root), flags)
    click.echo(f"Started {run.id}", err=True)
    try:
        wait_for_run(run)
        verdict = Check("job", "ok", f"{run.id} completed on {run.launch.profile}")
    except JobError as error:
        verdict = Check("job", "failed", str(error).replace("\n", "; "))
    # The job's verdict is the check; what it logged on the way shows how far it came.
    notes = [Check(name, "note", cell(value)) for name, value in run.progress().latest.items()]
    on_nodes = node_checks(run.dir, gpu=run.launch.device == "cuda", runs_code=bool(sandbox_users(lab)))
    return [*on_nodes, *notes, verdict]


def _print(checks: list[Check]) -> None:
    colours = {"ok": "green", "note": "cyan", "warning": "yellow", "failed": "red"}
    for check in checks:
        click.echo(
            f"{click.style(check.result.ljust(8), fg=colours[check.result])} {check.name:14} {cell(check.detail)}"
        )
