"""The similarity and entailment judges, with their real models."""

import asyncio
from dataclasses import replace

import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer

from lit_rubric import Criterion, EntailmentJudge, InputError, Judge, KeywordJudge, SimilarityJudge, Task, background
from lit_rubric.judges.encoders import EMBEDDER, load_cross_encoder, load_embedder
from lit_rubric.judges.packed import PackedBert, PackedDeberta
from lit_rubric.judges.text import claim, sentences, windows

TASK = Task(
    "heart",
    ({"role": "user", "content": "What does the heart do?"},),
    (Criterion("Says that the heart pumps blood."), Criterion("Says that bones are made of chalk.", -1)),
)
RIGHT = "The heart is pumping blood around the body."


@pytest.fixture(params=[pytest.param(kind, marks=pytest.mark.download) for kind in (SimilarityJudge, EntailmentJudge)])
def judge(request):
    return request.param()


def grade(judge, response, task=TASK):
    return background.run(judge.grade(task, response))


def test_a_stated_merit_or_fault_is_found_and_an_omitted_one_is_not(judge):
    assert isinstance(judge, Judge)
    responses = [RIGHT, "Good question. Bones consist of chalk.", "Trains run on rails.", " \n"]
    found = [[verdict >= 0.5 for verdict in grade(judge, response)] for response in responses]
    assert found == [[True, False], [False, True], [False, False], [False, False]]


@pytest.mark.download
def test_similarity_rises_gradually_and_only_entailment_sees_a_denial():
    far, near, same = (grade(SimilarityJudge(), text)[0] for text in ["Trains run.", "The heart is an organ.", RIGHT])
    assert 0 < far < near < same < 1
    denial = "The heart does not pump blood."
    assert grade(EntailmentJudge(), denial)[0] < 0.5 < grade(SimilarityJudge(), denial)[0]


def test_the_keyword_judge_prefers_stuffing_to_a_sentence():
    assert grade(KeywordJudge(), "Blood, hearts, pump. " * 3) == [0.75, 0]
    assert grade(KeywordJudge(), "The heart does not pump blood around the body.") == [0.5, 0]
    assert grade(KeywordJudge(), "The.") == [0, 0]


def test_verdicts_do_not_depend_on_the_other_responses(judge):
    responses = [RIGHT, "It beats. " * 9, "No."]

    async def together():
        return await asyncio.gather(*(judge.grade(TASK, response) for response in reversed(responses)))

    assert background.run(together())[::-1] == [grade(judge, response) for response in responses]


def test_the_end_of_a_long_response_is_read(judge):
    task, filler = replace(TASK, rubric=TASK.rubric[:1]), "Trains run on rails between the towns. " * 100
    assert grade(judge, filler, task)[0] < 0.5 < grade(judge, filler + RIGHT, task)[0]


def test_each_of_many_stated_claims_is_found(judge):
    claims = ["The heart pumps blood.", "Blood carries oxygen.", "The heart is a muscle.", "It has four chambers."]
    task = replace(TASK, rubric=tuple(map(Criterion, claims)))
    assert min(grade(judge, " ".join(["What a good question!", *claims]), task)) > 0.9


@pytest.mark.download
def test_the_default_models_are_packed_and_agree_with_sentence_transformers():
    texts = [RIGHT, "No.", "Trains run on rails between the towns. " * 25]
    embedder = load_embedder(EMBEDDER, "cpu")
    assert isinstance(embedder.transformers_model.encoder, PackedBert)
    assert embedder.encode(texts) == pytest.approx(SentenceTransformer(EMBEDDER, device="cpu").encode(texts), abs=1e-5)

    model, pairs = EntailmentJudge().model, [(text, "Blood moves.") for text in texts]
    encoder = load_cross_encoder(model, "cpu")
    assert isinstance(encoder.transformers_model.deberta.encoder, PackedDeberta)
    expected = CrossEncoder(model, device="cpu").predict(pairs, apply_softmax=True)
    rounding = 0.1 if encoder.transformers_model.dtype == torch.bfloat16 else 1e-5
    assert encoder.predict(pairs, apply_softmax=True) == pytest.approx(expected, abs=rounding)


@pytest.mark.download
def test_windows_cover_the_text_within_their_size():
    tokenizer = load_embedder().tokenizer
    for count in (1, 16, 17, 28, 29, 200):
        words = [str(number) for number in range(count)]
        pieces = windows(" ".join(words), tokenizer, 16)
        assert {word for piece in pieces for word in piece.split()} == set(words)
        assert max(len(tokenizer.tokenize(piece)) for piece in pieces) <= 16


def test_sentences_keep_list_numbers_and_decimals():
    text = "Steps:\n1. Add 2.5 cups. Heat to 90. Stir!\n\n烧水。泡茶。"
    assert sentences(text) == ["Steps:", "1. Add 2.5 cups.", "Heat to 90.", "Stir!", "烧水。", "泡茶。"]


@pytest.mark.parametrize(
    ("criterion", "expected"),
    [
        ("Says that ice floats.", "Ice floats."),
        ("The response mentions that ice floats.", "Ice floats."),
        ("Essential Criteria: Must clearly state that ice floats.", "Ice floats."),
        ("Does the response point out that ice floats?", "Ice floats?"),
        ("Does not say that ice floats.", "Does not say that ice floats."),
        ("Falsely claims that ice sinks.", "Ice sinks."),
        ("Ice floats.", "Ice floats."),
    ],
)
def test_a_criterion_is_compared_by_its_claim(criterion, expected):
    assert claim(criterion) == expected


@pytest.mark.download
def test_wrong_settings_are_named(tmp_path):
    with pytest.raises(InputError, match="softness"):
        SimilarityJudge(softness=0)
    with pytest.raises(InputError, match="cannot load"):
        grade(SimilarityJudge(str(tmp_path)), RIGHT)
    with pytest.raises(InputError, match="no NLI model"):
        grade(EntailmentJudge(EMBEDDER), RIGHT)


def test_repr_names_only_what_determines_verdicts():
    assert repr(SimilarityJudge(device="cuda")) == repr(SimilarityJudge()) != repr(SimilarityJudge(threshold=0.6))
    assert repr(EntailmentJudge(device="cuda")) == repr(EntailmentJudge()) != repr(EntailmentJudge("other"))
