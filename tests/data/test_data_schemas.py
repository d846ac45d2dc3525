"""Each schema, on model-written rows with the published fields."""

import json
import logging

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lit_rubric.data.loading import load_passages, load_tasks
from lit_rubric.errors import InputError
from lit_rubric.types import Criterion, Passage, Task


def user(text):
    return ({"role": "user", "content": text},)


def hub_criterion(text, points, verifier="llm"):
    return {"criterion": text, "points": points, "tags": {"verifier": verifier, "function": "", "parameters": None}}


def rubrichub(prompt, *criteria):
    return {"prompt": user(prompt), "reward_model": {"ground_truth": "", "rubrics": criteria, "style": "rubric"}}


def musique(answerable):
    paragraphs = [{"idx": n, "title": "Mill", "paragraph_text": text} for n, text in enumerate(["Old.", "Tall."])]
    row = {"id": "2hop", "question": "Who?", "answer": "Ann Lee", "answer_aliases": ["Lee"], "paragraphs": paragraphs}
    return row | {"answerable": answerable}


@pytest.fixture(params=["jsonl", "json", "parquet"])
def write(request, tmp_path):
    def write(*rows):
        path = tmp_path / f"rows.{request.param}"
        if request.param == "parquet":
            pq.write_table(pa.Table.from_pylist(list(rows)), path)
        else:
            path.write_text(json.dumps(rows, indent=1) if request.param == "json" else "\n".join(map(json.dumps, rows)))
        return path

    return write


CHAT = (*user("My ear hurts."), {"role": "assistant", "content": "Since when?"}, *user("Monday."))
SEARCH_R1 = "Search if you need to, then reply like <answer> Oslo </answer>. Question: Who wrote 'Question: Why'?\n"
MILL = (Passage("Mill", "It is old. It is tall."), Passage("1984", "A year."))
CASES = {
    "own": (
        {"id": 7, "prompt": CHAT, "rubric": [{"criterion": "Kind", "weight": -2.5, "protected": True}], "answers": [3]},
        Task("7", CHAT, (Criterion("Kind", -2.5, protected=True),), ("3",)),
    ),
    "own without a rubric": ({"id": "a", "prompt": "Who?", "answers": "Ann"}, Task("a", user("Who?"), (), ("Ann",))),
    "table": (
        {"id": "a", "prompt": "Why?", "criterion": "Says why", "weight": 2, "category": "facts"},
        Task("a", user("Why?"), (Criterion("Says why", 2, category="facts"),)),
    ),
    "RubricHub": (
        rubrichub("为什么?", hub_criterion("Says why", 9)) | {"Rubrics": [{"criterion": "A copy", "points": 1}]},
        Task("", user("为什么?"), (Criterion("Says why", 9),)),
    ),
    "HealthBench": (
        {
            "prompt_id": "p1",
            "prompt": CHAT,
            "rubrics": [{"criterion": "Alarms", "points": -8, "tags": ["level:example", "axis:accuracy"]}] * 2,
            "ideal_completions_data": None,
        },
        Task("p1", CHAT, (Criterion("Alarms", -8, category="accuracy"),) * 2),
    ),
    "ResearchQA": (
        {"id": "17-s4", "query": "Why?", "rubric": [{"rubric_item": "Does it say why?", "type": ["Other"]}]},
        Task("17-s4", user("Why?"), (Criterion("Does it say why?"),)),
    ),
    "RaR": (
        {
            "question": "Why?",
            "reference_answer": "Because of a long chain of reasons.",
            "rubric": [{"title": "Units", "description": "Pitfall Criteria: Omits units.", "weight": -1}],
        },
        Task("", user("Why?"), (Criterion("Pitfall Criteria: Omits units.", -1),)),
    ),
    "HotpotQA on the hub": (
        {
            "id": "h1",
            "question": "Who?",
            "answer": "no",
            "context": {"title": ["Mill", "1984"], "sentences": [["It is old.", " It is tall."], ["A year.", ""]]},
        },
        Task("h1", user("Who?"), answers=("no",), passages=MILL),
    ),
    "MuSiQue": (
        musique(answerable=True),
        Task("2hop", user("Who?"), (), ("Ann Lee", "Lee"), (Passage("Mill", "Old."), Passage("Mill", "Tall."))),
    ),
    "Bamboogle": ({"Question": "When?", "Answer": "2024-01-02"}, Task("", user("When?"), answers=("2024-01-02",))),
    "FlashRAG": (
        {"id": "007", "question": "who", "golden_answers": ["None", "", "NA"]},
        Task("007", user("who"), answers=("None", "NA")),
    ),
    "Search-R1": (
        {"id": "train_0", "prompt": user(SEARCH_R1), "reward_model": {"ground_truth": {"target": ["Ann", "Lee"]}}},
        Task("", user("Who wrote 'Question: Why'?"), answers=("Ann", "Lee")),
    ),
    "Search-R1 with plain truth and no instructions": (
        {"prompt": user("Ann has 2 cats. Question: How many?"), "reward_model": {"ground_truth": "2"}},
        Task("", user("Ann has 2 cats. Question: How many?"), answers=("2",)),
    ),
}


@pytest.mark.parametrize(("row", "expected"), CASES.values(), ids=CASES)
def test_schema_reads_the_same_from_every_format(write, row, expected):
    (task,) = load_tasks(write(row))
    assert task.id
    assert task == Task(expected.id or task.id, expected.messages, expected.rubric, expected.answers, expected.passages)


@pytest.mark.parametrize("write", ["jsonl", "json"], indirect=True)
@pytest.mark.parametrize("second", [" It is tall.", "It is tall."], ids=["HotpotQA", "2Wiki"])
def test_sentences_are_joined_by_one_space(write, second):
    context = [["Mill", ["It is old.", second]], ["1984", ["A year."]]]
    tasks = load_tasks(write({"_id": "h1", "question": "Who?", "answer": "no", "context": context}))
    assert tasks == [Task("h1", user("Who?"), answers=("no",), passages=MILL)]


def test_what_is_left_out_is_counted_in_one_line(write, caplog):
    rule = hub_criterion("last_word:last_word_sent", 10, "rule")
    mixed = rubrichub("A", rule, hub_criterion("Polite", 5), hub_criterion("", 5))
    path = write(mixed, rubrichub("B", rule), rubrichub("C", hub_criterion("Idle", 0)), mixed)
    with caplog.at_level(logging.INFO):
        assert [task.rubric for task in load_tasks(path)] == [(Criterion("Polite", 5),)]
    assert caplog.messages == [
        f"{path}: kept 1 tasks; left out criteria that only a rule can grade: 3, blank criteria: 2, "
        "tasks with nothing to grade: 2, repeated tasks: 1"
    ]
    with pytest.raises(InputError, match="holds no tasks after leaving out criteria that only a rule can grade: 1"):
        load_tasks(write(rubrichub("B", rule)))


def test_an_unanswerable_twin_is_left_out(write):
    (task,) = load_tasks(write(musique(answerable=True), musique(answerable=False) | {"paragraphs": []}))
    assert (task.id, len(task.passages)) == ("2hop", 2)


def test_ids_are_unique_and_do_not_depend_on_order(write):
    named = [("", "A", "x"), ("", "A", "y"), ("", "B", "x"), ("same", "C", "x"), ("same", "D", "x"), ("own", "E", "x")]
    rows = [{"id": name, "prompt": prompt, "rubric": [criterion]} for name, prompt, criterion in named]
    forward, backward = load_tasks(write(*rows)), load_tasks(write(*rows[::-1]))
    assert forward == backward[::-1]
    assert len({task.id for task in forward}) == 6
    assert forward[5].id == "own"
    assert forward[2].id == load_tasks(write({"prompt": "B", "rubric": ["edited"]}))[0].id


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"id": "0", "contents": '""Big" Mill"\nOld.\nTall.'}, Passage('"Big" Mill', "Old.\nTall.")),
        ({"contents": "Mill\nOld."}, Passage("Mill", "Old.")),
        ({"contents": "Old."}, Passage("", "Old.")),
        ({"title": "Mill", "contents": "Old.\nTall."}, Passage("Mill", "Old.\nTall.")),
        ({"title": 1984, "text": "NA"}, Passage("1984", "NA")),
    ],
)
def test_corpus_layouts(write, row, expected):
    assert list(load_passages(write(row))) == [expected]


def test_your_own_questions_bring_passages(tmp_path):
    row = {"prompt": "Who?", "answers": ["Ada"], "passages": ["Ask Ada.", {"title": "Ada", "text": "She knows."}]}
    (path := tmp_path / "questions.jsonl").write_text(json.dumps(row))
    assert [(p.title, p.text) for p in load_tasks(path)[0].passages] == [("", "Ask Ada."), ("Ada", "She knows.")]
