"""The job of `tp eval` for a self-play run: its checkpoints play its evaluation games against fixed opponents."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from tp.data.order import draw
from tp.data.tokens import ChatTokenizer
from tp.device import world
from tp.envs.pool import EnvironmentPools
from tp.errors import Interrupted, JobError
from tp.inference.sampler import Sampler
from tp.loop.failures import log_failures
from tp.methods.reinforce import report
from tp.methods.reinforce.components import named
from tp.methods.reinforce.config import ReinforceConfig
from tp.methods.reinforce.games import Games, plan_games
from tp.methods.reinforce.match import Match
from tp.methods.reinforce.opponents import ADAPTER, Player, fixed_opponent
from tp.methods.reinforce.result import Result
from tp.results.engines import start_sampler
from tp.results.match_settings import match_settings
from tp.results.reporting import report_sets
from tp.results.tasks import Matches, label_of
from tp.results.weights import Weights
from tp.rewards.pass_rates import wilson
from tp.runs.evaluations import ScoredSet
from tp.runs.job import Job


def run(job: Job) -> None:
    task = Matches.of(job.dir)
    world.start(job.device)
    config, context = match_settings(task)
    checkpoints = [Weights.of(subject) for subject in world.from_first(task.subjects(), job.world_size)]
    for weights in checkpoints:
        weights.require_sound(job.rank, job.world_size)
    first, policy = checkpoints[0], config.policy
    tokenizer = ChatTokenizer(policy.tokenizer, policy.model_name, context)
    playing: Job[ReinforceConfig] = replace(job, config=config, context=context)
    job.rewind(-1)
    with closing(EnvironmentPools(context)) as pools:
        length, adapter = policy.max_total_sequence_length, policy.lora_cfg.adapter(first.shape)
        sampler = start_sampler(job, first, tokenizer, policy.generation, length, policy.precision, adapter)
        sampler.limits.keep(EnvironmentPools, lambda: pools)

        def play(player: Player, step: int, split: str) -> dict[str, dict[str, float]]:
            results = _play(playing, sampler, pools, player)
            job.log_samples(step, report.samples(results, split, config.games_to_log))
            if world.anyone(job.stop_requested()):
                raise Interrupted
            log_failures(
                step, split, {"games failed, and do not count": [one.error for one in results] * (job.rank == 0)}
            )
            return {game: _figures(game, results) for game in named(config.env_sampler.eval)}

        base = play(Player("base", "actor"), first.step, "eval/base") if task.base else {}
        by_step: dict[int, list[ScoredSet]] = {}
        for weights in checkpoints:
            assert weights.checkpoint
            player = Player(f"step {weights.step}", "actor", str(weights.checkpoint.path / ADAPTER))
            found = play(player, weights.step, "eval")
            by_step[weights.step] = [
                _described(key, game.id, game.fixed_opponent, game.num_players).but(
                    figures=found[key], base=base.get(key, {})
                )
                for key, game in named(config.env_sampler.eval).items()
            ]
            report_sets(job, task.subject, by_step)


def _described(key: str, game: str, opponent: str, players: int) -> ScoredSet:
    name = key.partition("#")[0] + (f" vs {Path(opponent).name}" if players > 1 else "")
    return ScoredSet(name=label_of(name), label=label_of(name), source=f"{game} {opponent}", figures={})


def _play(job: Job[ReinforceConfig], sampler: Sampler, pools: EnvironmentPools, player: Player) -> list[Result]:
    """All ranks' games. The policy takes each seat in turn, and every checkpoint gets the same tasks and seeds."""
    config, matches = job.config, []
    sampling = config.model_sampler.build(job.context)
    for name, game in named(config.env_sampler.eval).items():
        opponent = fixed_opponent(game.fixed_opponent, job.context)
        opponent = replace(opponent, temperature=sampling.opponent_temperature, top_k=sampling.opponent_top_k)
        for i in range(config.evaluation_runs_per_env):
            players = [opponent] * (game.num_players - 1)
            players.insert(i % game.num_players, player)
            seeds = draw(config.seed, "trial", i) % 2**31, draw(config.seed, "eval", name, i)
            matches.append(Match(name, i, 0, tuple(players), *seeds))
    games = Games(sampler, plan_games(job, sampler, pools, validation=True), matches, {})
    shown = list(report.shown(matches, config.games_to_log))
    ours = {
        place: Result.of(matches[place], episode, None, shown=shown[place])
        for place, episode in zip(games.own, games.episodes(), strict=True)
    }
    everyones = {place: result for theirs in world.gather(ours) for place, result in theirs.items()}
    return [everyones[place] for place in sorted(everyones)]


def _figures(game: str, results: Sequence[Result]) -> dict[str, float]:
    own = [result for result in results if result.match.game == game]
    values: dict[str, list[float]] = defaultdict(list)
    for name, value in (pair for result in own for pair in result.numbers):
        values[name].append(value)
    if not values["win_rate"]:
        raise JobError(f"all {len(own)} games of {game} failed: {own[0].error}")
    rate, low, high = wilson(values["win_rate"])
    figures = {"win_rate": rate, "win_rate_low": low, "win_rate_high": high, "games": len(values["win_rate"])}
    return figures | {name: fmean(some) for name, some in values.items()}
