"""The result of `hptune confirm`, which reruns the finalists and the defaults on fresh seeds."""

from collections.abc import Iterator
from typing import Any

from hptune.core.caller import for_caller
from hptune.reporting.seeds import compare_over_seeds
from hptune.reporting.tables import confirmed_trials, searched_settings
from hptune.search.records import TrialRecord
from hptune.storage import confirmations, queries
from hptune.storage.catalog import StudyRecord
from hptune.storage.database import Transaction
from hptune.tasks.registry import TASKS

_PHRASES = {"better": "Better than", "tie": "Not detectably different from", "worse": "Worse than"}


def confirmation(tx: Transaction, study: StudyRecord, best: TrialRecord | None) -> tuple[dict[str, Any] | None, int]:
    """The result, or None until every rerun has finished, and the number of reruns left."""
    if (stored := confirmations.results(tx, study)) is None:
        return None, 0
    plan, runs, reruns_left = stored
    if reruns_left:
        return None, reruns_left
    task = TASKS.get(study.task)
    own_code = task is not None and not task.uses_training_loop
    result = compare_over_seeds(runs, plan["finalists"], plan["defaults"], study.metric, own_code)
    winner = None if result["winner"] is None else queries.trial(tx, study, result["winner"])
    result |= {"seeds": plan["seeds"], "params": winner and winner.params, "kept": bool(winner and winner.model)}
    return result | {"summary": list(_summary(result, best, own_code))}, 0


def _summary(result: dict[str, Any], best: TrialRecord | None, own_code: bool) -> Iterator[str]:
    winner, defaults, seeds = result["winner"], result["defaults"], len(result["seeds"])
    entries = confirmed_trials(result)
    if all(entry["mean"] is None for entry in entries.values()):
        yield "Every rerun failed, so nothing is confirmed."
        return
    if winner is not None:
        label = f"trial {winner}, the defaults" if defaults and defaults["number"] == winner else f"trial {winner}"
        yield f"Settings to reuse ({label}): {searched_settings(result)}"
    elif result["distinct_seeds"] == 1:
        yield "Nothing is confirmed: every seed gave the same scores, so the reruns cannot tell luck from a real gain."
    else:
        yield "No winner is confirmed: the trial with the best mean had the same score on every seed."
    if untested := [str(number) for number, entry in entries.items() if entry["untested"]]:
        if own_code:
            yield for_caller(
                f"The seed did not change the score of trial {', '.join(untested)}. Seed your code's random choices "
                "with `trial.seed`, or with HPTUNE_TRIAL_SEED in a command, and search again with --fresh."
            )
        else:
            yield "More validation rows, or a finer metric such as `loss`, would show what the seed changes."
    if 1 < result["distinct_seeds"] < seeds:
        yield f"Only {result['distinct_seeds']} of the {seeds} seeds count. The rest repeated their scores or failed."
    for outcome, phrase in _PHRASES.items():
        if numbers := [str(number) for number, entry in entries.items() if entry["against_defaults"] == outcome]:
            yield f"{phrase} the defaults: trial {', '.join(numbers)}."
    if tied := [str(number) for number, entry in entries.items() if entry["tied"]]:
        yield f"On these seeds, trial {winner} is not detectably better than trial {' or '.join(tied)}."
    for number, entry in entries.items():
        if failed := entry["scores"].count(None):
            yield f"Trial {number} failed or broke a constraint on {failed} of the {len(entry['scores'])} seeds."
    if best and best.number != result["finalists"][0]["number"]:
        yield f"Since these reruns, trial {best.number} has become the search's best. Run `hptune confirm` again."
