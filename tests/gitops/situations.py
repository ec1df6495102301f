"""A job in each phase, brought there by the real lifecycle, as the API server would return it."""

import json

from tests.controller.builders import World


def stored(world, unseen_edits=0):
    metadata = {"generation": world.job.metadata.generation + unseen_edits}
    return {"metadata": metadata, "status": json.loads(world.status.to_json())}


def in_each_phase():
    pending, starting = World(), World()
    starting.come_up()
    running, recovering, suspended, succeeded, failed = (World.training() for _ in range(5))
    recovering.remove(1)
    suspended.edit(suspend=True)
    suspended.end("Stopped", "Stopped")
    succeeded.finish()
    failed.end("Invalid", "Invalid")
    worlds = (pending, starting, running, recovering, suspended, succeeded, failed)
    return {world.status.phase: world for world in worlds}
