"""Turns the callback's calls, made deep inside an objective, into items of the generator that runs the objective."""

from collections.abc import Generator
from contextlib import closing
from typing import TypeVar

from greenlet import getcurrent, greenlet

from hptune.runners.hf_trainer.link import Link, TrainerFolder, TrainerReport, listening

T = TypeVar("T")


def with_trainer_reports(
    items: Generator[T, None, None], folder: TrainerFolder
) -> Generator[T | TrainerReport, None, None]:
    """Closing it raises GreenletExit in the objective, which `except Exception` does not catch.

    A thread would do this too, but an objective may set signal handlers, which only the main thread can.
    """
    consumer = getcurrent()

    def produce() -> None:
        with listening(Link(folder, consumer.switch)), closing(items):
            for item in items:
                consumer.switch(item)

    producer = greenlet(produce)
    # What the objective's module set on import, such as `numpy.seterr`, is in this context.
    producer.gr_context = consumer.gr_context
    try:
        item = producer.switch()
        while not producer.dead:
            yield item
            item = producer.switch()
    finally:
        while not producer.dead:
            producer.throw()
