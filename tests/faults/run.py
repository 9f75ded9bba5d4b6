"""Draws the faults from a seed, and shares their rounds among deployments that run side by side."""

import asyncio
import contextlib
import random

from tests.faults.deployment import Deployment
from tests.faults.round import WEIGHTS, Round, part_of


def draw(count, seed, weights=WEIGHTS):
    """Returns each round's faults, `count` in all. Every fifth round has a second one, in another part."""
    chance, rounds, deck = random.Random(seed), [], []
    while count:
        if not deck:
            deck = chance.sample(list(weights), sum(weights.values()), counts=weights.values())
        faults = [deck.pop()]
        if len(rounds) % 5 == 4 and count > 1 and deck and part_of(deck[-1]) != part_of(faults[0]):
            faults.append(deck.pop())
        # A neighbour goes first, as it waits for its own replies, which another fault could hold up.
        rounds.append(sorted(faults, key=lambda fault: part_of(fault) != "neighbour"))
        count -= len(faults)
    return rounds


async def run(faults, seed, deployments, on_round=lambda _: None):
    """Plays a round for each list of faults, and returns the rounds. The seed decides all but timing and routing."""
    rounds = []

    async def play(deployment, first):
        for number in range(first, len(faults), deployments):
            played = Round(deployment, number, random.Random(f"{seed} {number}"), faults[number])
            await played.play()
            rounds.append(played)
            on_round(played)

    async with contextlib.AsyncExitStack() as stack:
        # They start one by one, or the first ones would be short of CPU for their time-outs.
        started = [await stack.enter_async_context(Deployment(n, seed).running()) for n in range(deployments)]
        async with asyncio.TaskGroup() as group:
            for first, deployment in enumerate(started):
                group.create_task(play(deployment, first))
    return rounds
