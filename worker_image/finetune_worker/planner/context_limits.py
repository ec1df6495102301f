"""Says which degrees of context parallelism a job can have. `finetune check` and the job both ask here."""

from finetune_api import how
from finetune_worker.common.errors import InvalidStrategy
from finetune_worker.models.packing_limits import unsplittable
from finetune_worker.planner.sizes import JobSizes


def context_degrees(degrees: how.Parallelism, sizes: JobSizes, ranks: int) -> list[int]:
    """Lists the degrees that work beside the job's other ones. Each rank needs at least one attention head."""
    most = 1 if sizes.splitting_obstacle else max(1, sizes.attention_heads // degrees.tensor)
    return [degree for degree in degrees.context_degrees(ranks) if degree <= most]


def require_splittable(degrees: how.Parallelism, sizes: JobSizes, ranks: int) -> None:
    working = context_degrees(degrees, sizes, ranks)
    # The mesh refuses a number of ranks that the degrees do not divide.
    if degrees.context == 1 or degrees.context in working or not degrees.divides(ranks):
        return
    if sizes.splitting_obstacle:
        raise unsplittable(degrees.context, sizes.splitting_obstacle)
    share = f" for each of {degrees.tensor} tensor-parallel ranks" if degrees.tensor > 1 else ""
    raise InvalidStrategy(
        f"strategy.parallelism.context is {degrees.context}, but each rank needs an attention head, and the model has "
        f"only {sizes.attention_heads // degrees.tensor}{share}. With {ranks} ranks, use one of "
        f"{', '.join(map(str, working))}."
    )
