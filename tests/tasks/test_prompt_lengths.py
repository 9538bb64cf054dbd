from pathlib import Path

import pytest

from hptune.models.truncation import TokenCounter
from hptune.tasks.registry import TASKS


@pytest.mark.parametrize(("role", "extra"), [("anchor", 1), ("text", 1), ("positive", 2), ("negative", 2)])
def test_check_counts_the_tokens_of_the_studys_prompts(tiny_model, role, extra):
    def length(**prompts):
        counter = TokenCounter(str(tiny_model), Path(), prompts)
        return TASKS["embedding"].token_limits.lengths(counter, {role: ["a1 a2"]})["max_length"].item()

    assert length(query_prompt="b1 ", document_prompt="b1 b2 ") == length() + extra
