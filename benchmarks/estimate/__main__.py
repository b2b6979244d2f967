"""The benchmark's command line, and its table."""

import argparse

import envs
from actors.rollout.splits import Splits
from benchmarks import estimate
from benchmarks.estimate import h100
from benchmarks.estimate.actor import cpu_seconds
from benchmarks.estimate.phases import Phase, whole_round
from benchmarks.estimate.script import scripted_episodes
from benchmarks.workload import SMOLLM2
from t2spo_ray.config import ModelConfig
from t2spo_ray.config.loading import load_config
from t2spo_ray.modeling.chat import Chat
from t2spo_ray.modeling.hub import fetch_policy
from t2spo_ray.runs.schedule import Sampler, evaluation_round
from t2spo_ray.types import steps_of

RECIPES = ("alfworld-1.5b-one-gpu", "alfworld-1.5b", "alfworld-1.5b-shared", "alfworld-7b", "alfworld-7b-shared")


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.estimate", description=estimate.__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("games", help="a folder of ALFWorld's games")
    parser.add_argument("overrides", nargs="*", help="for every recipe")
    args = parser.parse_args()
    configs = {recipe: load_config(recipe, [f"env.data={args.games}", *args.overrides]) for recipe in RECIPES}
    config = configs[RECIPES[0]]
    folder = fetch_policy(ModelConfig(name=SMOLLM2)).folder
    spec, chat = envs.load(config.env), Chat.load(folder, config)
    splits = Splits.of(spec, config)
    trained = scripted_episodes(spec, chat, config, Sampler(splits.by_env, config).assignments(1))
    held_out = scripted_episodes(spec, chat, config, evaluation_round(splits.held_out, 0, config))
    steps = steps_of(trained)
    print(
        f"{len(trained)} episodes, {sum(each.success for each in trained)} of them won, with {len(steps):,} steps: "
        f"{sum(len(step.prompt) for step in steps):,} tokens of prompts and "
        f"{sum(len(step.reply.ids) for step in steps):,} of replies. An evaluation has {len(held_out)} games."
    )
    cpu = cpu_seconds(folder, spec, config, trained)
    print(f"The rollout actor took {cpu:.1f} CPU-seconds, measured.\n\n{h100.ASSUMPTIONS}\n")

    rounds = {recipe: whole_round(trained, held_out, each, cpu / len(steps)) for recipe, each in configs.items()}
    phases, work = rounds[RECIPES[0]]
    print(f"{'estimated seconds (limit)':26}", *(f"{name:>13}" for name in (*phases, "round")))
    for recipe, (phases, _) in rounds.items():
        total = Phase(sum(each.seconds for each in phases.values()), sum(each.limit for each in phases.values()))
        print(f"{recipe:26}", *(f"{each.seconds:6.1f} ({each.limit:4.1f})" for each in (*phases.values(), total)))
    print(
        f"\nThe update passes {work.tokens:,} tokens. Attention is asked for {work.pairs:,} pairs, "
        f"and the kernel's whole tiles hold {work.tiled_pairs / work.pairs:.2f} times as many."
    )


if __name__ == "__main__":
    main()
