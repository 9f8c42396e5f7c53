"""Orders the stages of tensors on different paths, which meet in the totals over the model."""

from collections.abc import Hashable, Iterator, Sequence

from ..language.errors import rule_error
from .pipeline import Pipeline
from .plan import Stage


def turns(pipelines: Sequence[Pipeline]) -> Iterator[tuple[list[tuple[Pipeline, Stage]], list[Hashable]]]:
    """Each pipeline runs its next stage once the model's totals that it needs are known.

    Gives the stages of each turn, and the totals that have all their parts after it.
    """
    queues = {pipeline: list(pipeline.stages) for pipeline in pipelines}
    owed: dict[Hashable, int] = {}
    for key in (key for pipeline in pipelines for keys in pipeline.gives.values() for key in keys):
        owed[key] = owed.get(key, 0) + 1
    while queues := {pipeline: queue for pipeline, queue in queues.items() if queue}:
        ready = [(own, queue[0]) for own, queue in queues.items() if own.needs[queue[0]].isdisjoint(owed)]
        # Tensors with other numbers of axes may have planned unrelated totals in another order.
        ready = ready or [(own, stage) for own, queue in queues.items() for stage in _overtaking(own, queue, owed)[:1]]
        if not ready:
            raise rule_error(
                'tensors reach the reductions with per="model" in different orders, so each waits for the other. '
                "Take them in one order on every branch.",
                next(node.origin for queue in queues.values() for node in queue[0].nodes() if node.op == "reduce"),
            )
        for pipeline, stage in ready:
            queues[pipeline].remove(stage)
            for key in pipeline.gives[stage]:
                owed[key] -= 1
        finished = [key for key, stages in owed.items() if not stages]
        for key in finished:
            del owed[key]
        yield ready, finished


def _overtaking(pipeline: Pipeline, queue: list[Stage], owed: dict[Hashable, int]) -> list[Stage]:
    """The stages that wait for no total, only read, and load nothing that the queue has yet to make."""
    unmade = {node for stage in queue for node in stage.reductions + stage.temporaries}
    reading = [stage for stage in queue if pipeline.needs[stage].isdisjoint(owed) and not stage.writes]
    return [stage for stage in reading if not any(stage.loads(node) and node in unmade for node in stage.nodes())]
