"""Renders a job's script. Whatever a user typed goes in quoted, for sbatch or for the shell."""

import os
import re
import shlex
import sys
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

from tp.cluster.caches import caches_of, hub_cache, hub_home, setup_lines
from tp.cluster.durations import for_slurm, parse_duration, warning_lead
from tp.cluster.profiles import Profile
from tp.cluster.site import mebibytes, names_clusters
from tp.errors import InputError
from tp.extend.recipe import Recipe

_TEMPLATE = "job.sbatch.j2"
_SEARCH_PATHS = {"PATH", "LD_LIBRARY_PATH", "PYTHONPATH"}
"""Where ``setup`` exports these, they are meant for the host, and would hide the image's own programs."""


@dataclass(frozen=True)
class Array:
    size: int
    max_parallel: int | None = None


@dataclass(frozen=True, kw_only=True)
class Script:
    name: str
    folder: Path
    """The run directory or, for an array, a folder with a link to each element's."""
    profile: Profile
    lab: Path
    runs: Path
    array: Array | None = None
    dependency: str | None = None
    recipe: Recipe | None = None

    def render(self) -> str:
        import jinja2

        site = self.profile.site
        if re.search(r"[\x00-\x1f\x7f\\]", str(self.folder)):
            raise InputError(
                f"Slurm cannot write to {str(self.folder)!r}, with a backslash or a control character in its path; "
                "set TP_RUNS_DIR to another folder"
            )
        folders = [self.lab / "sbatch_templates", Path(str(files("tp.sbatch_templates")))]
        templates = jinja2.Environment(
            loader=jinja2.FileSystemLoader(folders, encoding="utf-8-sig"),
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            keep_trailing_newline=True,
        )
        templates.filters |= {"quote": shlex.quote, "command": shlex.join}
        name = site.template or _TEMPLATE
        # A recipe's own template adds what it needs to the variables, and then includes the site's as ``base``.
        own = self.recipe and self.recipe.file(_TEMPLATE)
        try:
            template = templates.from_string(own.read_text("utf-8")) if own else templates.get_template(name)
            return template.render(self._variables(), base=name)
        except jinja2.TemplateNotFound as error:
            raise InputError(
                f"{self.profile.path}: there is no template {error.name}; put it in {folders[0]}"
            ) from None
        except (jinja2.TemplateError, UnicodeError, TypeError) as error:
            line = f":{error.lineno}" if isinstance(error, jinja2.TemplateSyntaxError) else ""
            known = ", ".join(self._variables())
            raise InputError(f"{folders[0] / name}{line}: {error}; a template may use {known}") from None

    def _variables(self) -> dict[str, object]:
        profile, site = self.profile, self.profile.site
        python = os.path.expanduser(site.python) if site.python else "python3" if site.container else sys.executable
        # The supervisor calls Slurm's commands, so it stays outside a container.
        supervisor = os.path.expanduser(site.supervisor_python or (sys.executable if site.container else python))
        return {
            "options": [_directive(option) for option in self.options()],
            "setup": site.setup,
            "env": self._env(),
            "run": shlex.quote(str(self.folder)) + ('/"$SLURM_ARRAY_TASK_ID"' if self.array else ""),
            "supervisor": [supervisor, "-P", "-m", "tp.node.supervisor"],
            "rank": [*self._srun(), *self._apptainer(), python, "-P", "-m", "tp.node.rank"],
            "profile": profile,
        }

    def _env(self) -> dict[str, str]:
        profile, site = self.profile, self.profile.site
        topology = {
            "TUNEPLANE_CLUSTER_NUM_NODES": str(profile.nodes),
            "TUNEPLANE_CLUSTER_GPUS_PER_NODE": str(profile.devices_per_node),
        }
        if not site.container or caches_of(site).unknown:
            return site.variables | topology
        # A container may have another home, or an HF_HOME of its own, and would not find what was downloaded.
        return {"HF_HOME": str(hub_home())} | site.variables | topology

    @property
    def _ranks_per_node(self) -> int:
        return 1 if self.recipe and self.recipe.per_node else self.profile.devices_per_node

    @property
    def _cpus_per_rank(self) -> int | None:
        cpus = self.profile.site.cpus_per_device
        devices = self.profile.devices_per_node // self._ranks_per_node
        return (cpus or 1) * devices if cpus or devices > 1 else None

    def options(self) -> list[str]:
        """For sbatch, unquoted."""
        profile, site = self.profile, self.profile.site
        if profile.local:
            return []
        limit = parse_duration(site.time) if site.time else None
        gpus = f"{site.gres}:{profile.devices_per_node}"
        gpus = gpus if site.gpu_option == "gres" else gpus.removeprefix("gpu:")
        values = {
            "job-name": self.name,
            "nodes": profile.nodes,
            "ntasks-per-node": self._ranks_per_node,
            site.gpu_option: profile.device == "cuda" and site.gpu_option != "none" and gpus,
            "cpus-per-task": self._cpus_per_rank,
            site.memory_option: self._memory(),
            "time": limit and for_slurm(limit),
            "clusters": site.named_clusters,
            "partition": site.partition,
            "account": site.account,
            "qos": site.qos,
            "constraint": site.constraint,
            "array": self.array and self._indices(self.array),
            "dependency": self.dependency,
            "kill-on-invalid-dep": self.dependency and "yes",
            "output": str(self.folder).replace("%", "%%") + ("/%a" if self.array else "") + "/job.log",
            "open-mode": "append",
            "signal": f"B:USR2@{min(65535, warning_lead(parse_duration(site.warning), limit))}",
        }
        requeue = [] if "--no-requeue" in site.sbatch else ["--requeue"]
        more = [option for option in site.sbatch if not names_clusters(option)]
        return [*(f"--{name}={value}" for name, value in values.items() if value), *requeue, *more]

    def _memory(self) -> str | None:
        site = self.profile.site
        if not site.memory_per_device or site.memory_option == "none":
            return None
        size = mebibytes(site.memory_per_device)
        if site.memory_option == "mem":
            size *= self.profile.devices_per_node
        elif site.memory_option == "mem-per-cpu":
            size = max(1, size // (site.cpus_per_device or 1))
        return f"{size}M"

    @staticmethod
    def _indices(array: Array) -> str:
        return f"0-{array.size - 1}" + (f"%{array.max_parallel}" if array.max_parallel else "")

    def _srun(self) -> list[str]:
        profile, site = self.profile, self.profile.site
        if profile.local and not profile.allocated:
            return []
        # --export: a site's SBATCH_EXPORT=NONE would otherwise keep the script's variables from the ranks.
        command = ["srun", "--kill-on-bad-exit=1", "--export=ALL"]
        if profile.allocated:
            each = self._ranks_per_node
            shape = {"nodes": profile.nodes, "ntasks": profile.nodes * each, "ntasks-per-node": each}
            command += ["--overlap", *(f"--{name}={count}" for name, count in shape.items())]
        elif self._cpus_per_rank:
            command.append(f"--cpus-per-task={self._cpus_per_rank}")  # Slurm 22.05 to 23.11 does not pass it on
        if site.container and site.container.runtime == "pyxis":
            mounts = ",".join(self._mounts())
            command += [f"--container-image={site.container.image}", f"--container-mounts={mounts}"]
            # Of an option that is given twice, only the last reaches the nodes.
            others = [option for option in site.srun if not option.startswith("--container-env=")]
            return [*command, f"--container-env={','.join(self._host_variables())}", *others]
        return command + site.srun

    def _host_variables(self) -> list[str]:
        """Pyxis lets the image's value of a variable win, unless the variable is among these."""
        site = self.profile.site
        exports = (line for line in setup_lines(site) if line.startswith("export "))
        exported = [name for line in exports for name in re.findall(r"\s([A-Za-z_]\w*)=", line.partition(" #")[0])]
        inherited = [name for name in ("HF_HUB_CACHE", "HF_TOKEN_PATH") if name in os.environ]
        asked = [option.partition("=")[2] for option in site.srun if option.startswith("--container-env=")]
        names = [*self._env(), *(name for name in exported if name not in _SEARCH_PATHS), *inherited, "MASTER_ADDR"]
        return list(dict.fromkeys([*names, *(name for listed in asked for name in listed.split(","))]))

    def _apptainer(self) -> list[str]:
        container = self.profile.site.container
        if container is None or container.runtime == "pyxis":
            return []
        gpus = ["--nv"] if self.profile.device == "cuda" else []
        return [container.runtime, "exec", *gpus, "--bind", ",".join(self._mounts()), container.image]

    def _mounts(self) -> list[str]:
        """The lab, the runs and Hugging Face's cache appear at their own paths."""
        caches = [str(folder) for folder in (hub_home(), hub_cache()) if os.path.isdir(folder)]
        own = [str(self.lab), str(self.runs), str(self.runs.resolve()), *caches]
        if odd := next((path for path in own if re.search("[,:]", path)), None):
            raise InputError(f"a container cannot mount {odd}, with a comma or a colon in its path; rename it")
        extra = self.profile.site.container.mounts if self.profile.site.container else []
        return list(dict.fromkeys(mount if ":" in mount else f"{mount}:{mount}" for mount in (*own, *extra)))


def _directive(option: str) -> str:
    """sbatch splits its lines at spaces, knows double quotes and backslashes, and expands nothing."""
    name, equals, value = option.partition("=")
    if re.fullmatch(r"[\w%+,./:=@-]*", value):
        return option
    return name + equals + '"' + re.sub(r'(["\\])', r"\\\1", value) + '"'
