"""`init --task reranker`: a classifier of queries and their candidate answers, judged by how it ranks them."""

from collections.abc import Mapping

import pyarrow.compute as pc

from hptune.auto.base_models import candidates
from hptune.config.study import AUTO
from hptune.data.dataset import Dataset
from hptune.data.language import guess_language
from hptune.data.roles import columns_named_for, is_named_for
from hptune.data.table import Table
from hptune.scaffold.column_kinds import Kind, median_length
from hptune.scaffold.draft import Draft
from hptune.tasks.registry import TASKS

_RANKING_METRIC = "ndcg@10"


def find_roles(table: Table, kinds: list[Kind], given: Mapping[str, int]) -> dict[str, int]:
    """A query repeats for each of its candidates, or else it is the shorter text."""
    roles = {{"anchor": "text", "positive": "text_pair"}.get(role, role): n for role, n in given.items()}
    free = [position for position in range(len(kinds)) if position not in roles.values()]
    if not roles.keys() & {"label", "score"}:
        targets = [n for n in free if kinds[n] == "binary"] or [n for n in free if kinds[n] in ("grade", "number")]
        named = [n for n in columns_named_for(table, "label", "score") if n in free]
        if len(targets := [n for n in targets if n in named] or named or targets) != 1:
            cause = "a reranker needs one column that says whether each answer is relevant to its query."
            fix = "Name it with --columns label=COLUMN. For lists of negatives, use --task embedding."
            raise table.error(cause, fix)
        roles["score" if kinds[targets[0]] in ("grade", "number") else "label"] = targets[0]
    plain = [n for n in free if n not in roles.values() and not table.is_nested(n)]
    # Short queries that repeat look like classes.
    texts = [n for n in plain if kinds[n] in ("text", "class")]
    distinct = {n: len(pc.unique(table.text(n))) / len(table.lines) for n in texts}
    if "text_pair" not in roles and (answers := [n for n in texts if kinds[n] == "text"]):
        roles["text_pair"] = max(answers, key=lambda n: distinct[n] * median_length(table, n))
    if "text" not in roles and (queries := [n for n in texts if n != roles.get("text_pair")]):
        queries = [n for n in queries if is_named_for("anchor", table.name(n))] or queries
        roles["text"] = max(queries, key=lambda n: distinct[n] * median_length(table, n))
    if not roles.keys() >= {"text", "text_pair"}:
        fix = "Name them with --columns text=QUERY,text_pair=ANSWER."
        raise table.error("a reranker needs a column of queries and a column of answers.", fix)
    return roles


def base_model(data: Dataset) -> str:
    """The cross-encoders on the list are English, so other languages are left to `model: auto`."""
    language = guess_language(data.splits["train"]["text_pair"][:500].to_pylist())
    return AUTO if language == "other" else candidates("ranking", "english")[0].name


def choose_metric(data: Dataset, draft: Draft) -> None:
    if _RANKING_METRIC not in TASKS[draft.values["task"]].metrics(data.traits):
        draft.said.append("Note: ranking metrics need labels of 0 and 1, so this study does not use one.")
    elif all(_has_something_to_rank(data, split) for split in list(data.splits)[1:]):
        draft.values["metric"] = _RANKING_METRIC
    else:
        draft.values["metric"] = "average_precision"
        cause = "no held-out query has both a relevant and an irrelevant answer"
        draft.said.append(f"Note: {cause}, so all pairs are ranked together.")


def _has_something_to_rank(data: Dataset, split: str) -> bool:
    labels = data.splits[split].group_by("text").aggregate([("label", "count_distinct")])
    return bool(pc.max(labels["label_count_distinct"]).as_py() > 1)
