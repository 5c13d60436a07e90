"""What to do about a job that sbatch has refused."""

import re

_PARTITION = (
    "give --partition, or set partition in the profile; `sinfo -s` lists them. "
    "Where the site chooses the partition itself, write `partition: null`"
)
_ADVICE = {
    r"mem-per-cpu": "set `memory_option: mem-per-cpu` in the profile, or `none` if the site takes no memory option",
    r"mem-per-gpu": "set `memory_option: mem-per-gpu` in the profile, or `none` if the site takes no memory option",
    r"\bmem(ory)?\b": "lower memory_per_device in the profile, or set its memory_option to mem-per-cpu or none",
    r"(invalid|no) partition|(specif|select|choos|request|without)\w* (a |the )?(--)?partition": _PARTITION,
    r"\baccount\b": "give --account, or set account in the profile",
    r"time limit": "give a shorter --time; the run requeues itself when it is up",
    r"qos": "check qos in the profile, and your limits with `sacctmgr show qos`",
    r"dependency": "the job to follow has left the queue; submit without --after",
    r"--cluster": "check clusters in the profile, and SLURM_CLUSTERS",
    r"requeue": "add --no-requeue to the list under sbatch in the profile; the run then goes on in new jobs",
    r"option": "check the list under sbatch in the profile",
}

_LIMITS = {
    r"^QOSMin": "ask for more of that, or choose another qos in the profile",
    r"Submit|Jobs": "wait until some of your jobs have ended, or give an --account that may submit",
    r"Grp.*(Minutes|Wall)": "too little of the budget is left for this job; give a shorter --time or another --account",
    r"Wall|Time|Minutes": "give a shorter --time; the run requeues itself when it is up",
    r"Mem": "lower memory_per_device in the profile",
    r"Cpu": "lower cpus_per_device in the profile, or ask for fewer devices",
    r"GRES|Node|Billing": "ask for fewer devices",
}
"""By parts of the names that Slurm gives its limits, such as QOSMaxWallDurationPerJobLimit."""


def advice(words: str) -> str:
    if "accounting/QOS policy" in words:
        return _about_limit(words)
    fallback = "`tp profiles detect` writes profiles that fit this cluster"
    return next((text for sign, text in _ADVICE.items() if re.search(sign, words.lower())), fallback)


def _about_limit(words: str) -> str:
    """Slurm's sentence lists every kind of limit. The one that applies is named in a line before it."""
    of_qos = "`sacctmgr show qos`"
    of_account = "`sacctmgr show assoc user=$USER`"
    match = re.search(r"\b(?:QOS|Assoc|Max)[A-Z]\w+", words)
    if not match:
        return f"Slurm does not say which limit; compare the job's time and size with {of_qos} and {of_account}"
    limit = match[0]
    owner, command = ("your account", of_account) if limit.startswith("Assoc") else ("the QOS", of_qos)
    fix = next((text for sign, text in _LIMITS.items() if re.search(sign, limit)), "ask for less")
    return f"the limit is {limit} of {owner}, which {command} shows: {fix}"
