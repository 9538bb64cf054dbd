"""Tags, entities, and the alignment of words with tokens and windows."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from seqeval import metrics as seqeval
from transformers import AutoTokenizer

from hptune.core.errors import BadParameter
from hptune.core.outcomes import values
from hptune.models.probe import sample_by_class
from hptune.tasks.token_classification import metrics, text
from hptune.tasks.token_classification.tags import TagSet, entities, fill_gaps
from hptune.tasks.token_classification.windows import NO_WORD, Windows
from tests import tagged

TAG = st.sampled_from(["O", "B-PER", "I-PER", "B-creative-work", "I-creative-work"])


@pytest.fixture(scope="module", params=tagged.TOKENIZERS)
def tokenizer(request, tmp_path_factory):
    return AutoTokenizer.from_pretrained(tagged.model(tmp_path_factory.mktemp("model"), request.param))


def entity_metrics(*sides):
    return metrics.entity_metrics(*(list(map(entities, side)) for side in sides))


@given(st.lists(st.lists(st.tuples(TAG, TAG), min_size=1, max_size=8), min_size=1, max_size=6))
@pytest.mark.filterwarnings("ignore::seqeval.metrics.v1.UndefinedMetricWarning")
def test_the_metrics_equal_seqevals(pairs):
    predicted, true = ([[pair[side] for pair in sentence] for sentence in pairs] for side in (0, 1))
    assert values(entity_metrics(predicted, true)) == pytest.approx(
        {
            "entity_f1": seqeval.f1_score(true, predicted),
            "entity_precision": seqeval.precision_score(true, predicted),
            "entity_recall": seqeval.recall_score(true, predicted),
        }
    )
    assert metrics.token_accuracy(predicted, true).value() == pytest.approx(seqeval.accuracy_score(true, predicted))


def test_a_resample_of_the_outcomes_is_the_f1_of_those_sentences():
    true, predicted = np.random.default_rng(1).choice(["O", "B-PER", "I-PER"], (2, 40, 6)).tolist()
    rows = np.random.default_rng(0).integers(40, size=40)
    wanted = seqeval.f1_score([true[row] for row in rows], [predicted[row] for row in rows])
    assert entity_metrics(predicted, true)["entity_f1"].value(rows) == pytest.approx(wanted) != 0


@pytest.mark.parametrize(
    ("classes", "outputs"),
    [
        ("O B-PER B-LOC I-LOC", "O B-PER B-LOC I-LOC I-PER"),
        ("B-NP I-NP B-VP", "B-NP I-NP B-VP I-VP"),
        ("NOUN VERB INTJ", None),
        ("O N V ^ NN", None),
        ("0 1 2", None),
    ],
)
def test_only_iob_tags_mark_entities_and_each_type_gets_an_inside_tag(classes, outputs):
    tags = TagSet(classes.split())
    assert (tags.marks_entities, tags.outputs) == (bool(outputs), tuple((outputs or classes).split()))


def test_a_word_without_tokens_joins_only_an_entity_that_goes_on_across_it():
    assert fill_gaps(["B-A", None, None, "I-A", None, "B-A", None]) == ["B-A", "I-A", "I-A", "I-A", "O", "B-A", "O"]
    assert fill_gaps([None, "I-A", None, "I-B"]) == ["O", "I-A", "O", "I-B"]


@pytest.mark.parametrize(
    ("words", "written"),
    [
        ('" Go , " said Anna \'s son ( 5 ) .', '"Go," said Anna\'s son (5).'),
        ("住 在 北 京 。 OK", "住在北京。 OK"),
    ],
)
def test_words_are_joined_as_people_write_them(words, written):
    assert "".join(text.as_written(words.split())) == written
    assert "".join(text.spaced(words.split())) == words


def pieces_of_each_word(tokenizer, windows):
    ids = windows.flat["input_ids"]
    return [tokenizer.decode(ids[windows.words == word]).replace(" ", "") for word in range(len(windows.has_tokens))]


@pytest.mark.parametrize("spacing", [text.spaced, text.as_written])
def test_each_token_belongs_to_its_word_and_the_inputs_are_the_tokenizers_own(tokenizer, spacing):
    sentences = [["Anna", "met", "(", "U.S.", ")", "Riga", ","], ["we", "San Remo", "with", "x"]]
    windows = Windows(tokenizer, [spacing(words) for words in sentences])
    assert pieces_of_each_word(tokenizer, windows) == [word.replace(" ", "") for row in sentences for word in row]
    assert windows.words[windows.is_first].tolist() == list(range(11))
    assert (windows.words[np.flatnonzero(windows.is_first) - 1] != windows.words[windows.is_first]).all()
    wanted = tokenizer(["".join(spacing(words)) for words in sentences], padding=True, return_tensors="pt")
    given = windows.padded(np.arange(2), wanted["input_ids"].device)
    assert {name: given[name].tolist() for name in given} == {name: wanted[name].tolist() for name in wanted}


@pytest.mark.parametrize(("kind", "invisible"), [("bert", "\u200b"), ("xlm-roberta", "\xa0")])
def test_a_word_that_tokenizes_to_nothing_does_not_shift_the_others(kind, invisible):
    tokenizer = AutoTokenizer.from_pretrained(tagged.model("model", kind))
    sentences = [[invisible, "Anna", invisible, "Riga", invisible], [invisible], ["we"]]
    windows = Windows(tokenizer, [text.spaced(words) for words in sentences])
    assert pieces_of_each_word(tokenizer, windows) == ["", "Anna", "", "Riga", "", "", "we"]
    assert windows.has_tokens.tolist() == [False, True, False, True, False, False, True]


@pytest.mark.parametrize("limit", [3, 4, 9, 34])
def test_windows_predict_every_token_once_and_away_from_their_edges(tokenizer, limit, monkeypatch):
    sentences = [row["tokens"] for names in (1, 5, 20) for row in tagged.sentences(3, names=names)] + [["a" * 90]]
    monkeypatch.setattr(tokenizer, "model_max_length", limit)
    windows = Windows(tokenizer, [text.spaced(words) for words in sentences])
    whole = tokenizer([" ".join(words) for words in sentences], add_special_tokens=False)["input_ids"]
    assert windows.flat["input_ids"][windows.words != NO_WORD].tolist() == [token for ids in whole for token in ids]
    assert windows.lengths.max() == limit
    assert windows.words[windows.is_first].tolist() == list(range(sum(map(len, sentences))))
    for row in np.flatnonzero(np.diff(windows.sentences) == 0):
        before, after = (windows.words[windows.tokens(np.array([number]))] for number in (row, row + 1))
        assert (before[-1 - (limit - 2) // 8 :] == NO_WORD).all()
        assert (after[: (limit - 2) // 8] == NO_WORD).all()


def test_a_limit_that_leaves_no_room_for_text_is_refused():
    tokenizer = AutoTokenizer.from_pretrained(tagged.model("model"), model_max_length=2)
    with pytest.raises(BadParameter, match="special tokens"):
        Windows(tokenizer, [["we"]])


def test_the_probes_sample_keeps_the_rare_tags_and_its_weights_restore_the_frequencies():
    tags = np.random.default_rng(1).permutation(np.repeat([0, 1, 3], [900, 90, 10]))
    chosen, weights = sample_by_class(tags, 110)
    assert np.bincount(tags[chosen]).tolist() == [50, 50, 0, 10]
    np.testing.assert_allclose(np.bincount(tags[chosen], weights), [99, 9.9, 0, 1.1])
