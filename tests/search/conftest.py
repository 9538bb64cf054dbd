from contextlib import ExitStack

import pytest

from hptune.api.entering import enter
from hptune.api.target import Target
from hptune.search.ledger import Ledger
from hptune.search.presence import Worker
from hptune.tracking.observer import Observer


class NoChild:
    def ask(self, request):
        pass


@pytest.fixture
def join():
    """Stores or joins a study, and gives a worker's ledger of it."""
    with ExitStack() as stack:

        def join(values, fresh=False, observer=None):
            target = Target.of(values)
            study, data = target.prepare()
            database = stack.enter_context(target.database())
            record = enter(
                database, target, study, data, NoChild(), fresh, Observer() if observer is None else observer
            )
            return Ledger(database, record, study, Worker.this_process())

        yield join
