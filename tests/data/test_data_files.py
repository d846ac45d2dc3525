"""Files as people save them, and the errors for broken ones."""

import json
import subprocess
import sys

import pytest

from lit_rubric.data.loading import MAX_CRITERIA, load_passages, load_tasks
from lit_rubric.data.sources import MAX_ROW_CHARS
from lit_rubric.errors import InputError
from lit_rubric.types import Criterion, Passage

TABLE = """prompt,criterion,weight,protected
"Café, or tea?",Names one,1.5,
"Café, or tea?","Is rude;
or worse",-2,true
녹차?,提到水温,,
"""
FIRST, SECOND = (
    '{"prompt": "Café, or tea?", "rubric": [{"criterion": "Names one", "weight": 1.5}, '
    '{"criterion": "Is rude;\\nor worse", "weight": -2, "protected": true}]}',
    '{"prompt": "녹차?", "rubric": ["提到水温"]}',
)
SPELLINGS = {
    "windows.CSV": "\ufeff" + TABLE.replace("\n", "\r\n"),
    "title.csv": "Our prompt list; draft, v2\n\n" + TABLE.replace("녹차", ",,,\n\n녹차"),
    "header.csv": TABLE.replace("prompt,criterion,weight,protected", " Prompt , CRITERION,Points ,Protected,,"),
    "decomposed.csv": TABLE.replace("é", "e\u0301", 1),
    "joined.csv": TABLE.replace("녹차", "prompt,criterion,weight,protected\n녹차"),
    "merged.csv": 'prompt;criterion;weight;protected\nCafé, or tea?;Names one;1,5\n;"Is rude;\nor worse";−2;YES \n'
    "녹차?;提到水温",
    "apart.tsv": "id\tcriterion\tprompt\tweight\tprotected\n1\tNames one\tCafé, or tea?\t1.5\n\t提到水温\t녹차?\n"
    '3\t"Is rude;\nor worse"\tCafé, or tea?\t-2\t1\n',
    "windows.jsonl": f"\ufeff{FIRST}\r\n\r\n{SECOND}\r\n",
    "typed.jsonl": f"{FIRST}\n{SECOND}".replace("1.5", '"1.5"').replace("weight", "Weight").replace("prompt", "Prompt"),
    "array.json": f"[{FIRST},\n{SECOND}]",
    "lines.json": f"{FIRST}\n{SECOND}\n",
}


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return write


@pytest.mark.parametrize("name", SPELLINGS)
def test_every_spelling_gives_the_same_tasks_and_ids(write, name, caplog):
    clean = load_tasks(write("clean.csv", TABLE))
    assert [(task.messages[0]["content"], task.rubric) for task in clean] == [
        ("Café, or tea?", (Criterion("Names one", 1.5), Criterion("Is rude;\nor worse", -2, protected=True))),
        ("녹차?", (Criterion("提到水温"),)),
    ]
    assert load_tasks(write(name, SPELLINGS[name])) == clean
    assert not caplog.records


def test_no_type_is_inferred(write):
    table = load_tasks(write("a.csv", "id,prompt,criterion\n007,2024-01-02,NA\n1e3,null,None\n"))
    assert [(task.id, task.messages[0]["content"], task.rubric[0].text) for task in table] == [
        ("007", "2024-01-02", "NA"),
        ("1e3", "null", "None"),
    ]
    (task,) = load_tasks(write("a.jsonl", '{"question": "Which?", "answer": [3.10, 7, "007"]}'))
    assert task.answers == ("3.10", "7", "007")


def test_a_cell_may_be_longer_than_the_csv_modules_default_limit(write):
    (task,) = load_tasks(write("a.csv", f"prompt,criterion\n{'x' * 200_000},Short"))
    assert len(task.messages[0]["content"]) == 200_000


def test_an_edited_file_is_read_again(write):
    assert load_tasks(write("a.csv", "prompt,criterion\nA,old"))[0].rubric[0].text == "old"
    assert load_tasks(write("a.csv", "prompt,criterion\nA,new"))[0].rubric[0].text == "new"


@pytest.mark.parametrize(
    ("name", "content"),
    [("a.csv", "prompt,criterion,score\nA,x,5"), ("a.jsonl", '{"prompt": "A", "rubric": ["x"], "score": [5]}')],
)
def test_an_unknown_column_is_named(write, caplog, name, content):
    load_tasks(path := write(name, content))
    assert caplog.messages == [f"{path}: ignored the unknown columns score"]


def own(*rubric, **fields):
    return f"{SECOND}\n\n" + json.dumps({"prompt": "A", "rubric": rubric} | fields)


BROKEN = [
    ("a.jsonl", own({"criterion": "x", "weight": float("nan")}), "line 3, field rubric[0].weight: should be a finite"),
    ("a.jsonl", own("x", {"criterion": "y", "weight": "inf"}), "line 3, field rubric[1].weight: should be a finite"),
    ("a.jsonl", own({"criterion": "x", "weight": 1e308}), "line 3, field rubric[0].weight: should be less than"),
    ("a.jsonl", own({"criterion": "x", "weight": True}), "line 3, field rubric[0].weight: should be a number"),
    ("a.jsonl", own({"criterion": "x", "weight": 0}), "line 3, field weight: the task's weights are all 0"),
    ("a.jsonl", own({"criterion": "x", "wieght": 2}), "line 3, field rubric[0].wieght: unknown"),
    ("a.jsonl", own(" "), "line 3, field rubric[0].criterion: missing or empty"),
    ("a.jsonl", own(), "line 3, field rubric: missing or empty"),
    ("a.jsonl", own(rubric="x"), "line 3, field rubric: should be a valid list"),
    ("a.jsonl", own("x", prompt=None), "line 3, field prompt: missing or empty"),
    ("a.jsonl", own("x", prompt=[{"role": "user", "text": "A"}]), "line 3, field prompt: needs a user message"),
    ("a.jsonl", own("x", prompt=[{"role": "human", "content": "A"}]), "line 3, field prompt[0].role: should be"),
    ("a.jsonl", own("x", prompt="half \ud83d"), "line 3, field prompt[0].content"),
    ("a.jsonl", own("x", prompt="x" * 1_000_001), "line 3, field prompt[0].content: String should have at most"),
    ("a.jsonl", own(*["x"] * (MAX_CRITERIA + 1)), "line 3, field rubric: 501 criteria are over the limit"),
    ("a.jsonl", "x" * (MAX_ROW_CHARS + 1), "line 1: over the limit"),
    ("a.jsonl", SECOND + '\n{"rubric": ["x"]}', "line 2, field prompt: missing"),
    ("a.jsonl", SECOND + '\n{"prompt": ', "line 2, column 11: not valid JSON"),
    ("a.jsonl", '"text"', "line 1: expected an object"),
    ("a.jsonl", '{"input": "A", "checks": []}', "got the fields 'input', 'checks'"),
    ("a.jsonl", '{"question": "A", "answer": NaN}', "line 1, field answer[0]: should be a valid string"),
    ("a.jsonl", "\n", "holds no tasks"),
    ("a.json", f"[\n{SECOND},\n]", "line 3, column 1: not valid JSON"),
    ("a.json", '[{"query": "A", "rubric": [{}]}]', "row 1, field rubric[0].rubric_item: missing or empty (read as"),
    ("a.csv", 'prompt,criterion,weight\nA,x,"1,250"', "row 2, field weight: the mark could set off decimals or"),
    ("a.csv", "prompt;criterion;weight\nA;x;1.250", "row 2, field weight: the mark could set off decimals or"),
    ("a.csv", "prompt,criterion,weight\nA,x,NA", "row 2, field weight: should be a valid number"),
    ("a.csv", "prompt,criterion,weight\nA,x,1\nB,x,0\n,y,0", "row 3, field weight: the task's weights are all 0"),
    ("a.csv", "prompt,criterion,protected\nA,x,maybe", "row 2, field protected"),
    ("a.csv", "Title\nprompt,criterion\n,x", "row 3, field prompt: missing or empty, with no task above"),
    ("a.csv", "prompt,criterion,\nTea, or not?,x", "row 2: more cells than columns"),
    ("a.csv", 'prompt,criterion\nA,"x\nB,y\n', "row 2: not valid CSV"),
    ("a.csv", "prompt,criterion,weight,Weight\nA,x,1,2", "row 1: more than one column is named weight"),
    ("a.csv", "question,answer\nWho?,\"['Ann', 'Lee']\"", "row 2, field answer: is a list saved as text"),
    ("a.csv", "A,x,1", "none of the first 20 rows is a header"),
    ("a.csv", "prompt,criterion\n녹차?,x".encode("cp949"), "not UTF-8"),
    ("a.parquet", "version https://git-lfs.github.com/spec/v1", "not a readable Parquet file"),
    ("a.xlsx", "", "expected a file that ends in"),
]


@pytest.mark.parametrize(("name", "content", "words"), BROKEN, ids=[words for *_, words in BROKEN])
def test_a_broken_file_gets_one_line_that_locates_the_fault(write, name, content, words):
    with pytest.raises(InputError) as caught:
        load_tasks(path := write(name, content))
    message = str(caught.value)
    assert message.startswith(str(path))
    assert words in message
    assert "\n" not in message
    assert len(message) < 400


def test_passages_are_read_as_they_are_asked_for(write):
    passages = load_passages(write("a.jsonl", '{"text": ""}\n{"title": "Mill", "text": "Old."}\n{"body": "Tall."}'))
    assert next(passages) == Passage("Mill", "Old.")
    with pytest.raises(InputError, match="line 3: expected text or contents"):
        next(passages)
    with pytest.raises(InputError, match="holds no passages"):
        list(load_passages(write("a.tsv", "id\ttext\ttitle\n")))


def test_built_in_sets():
    assert len(load_tasks("builtin:everyday-train")) >= 200
    assert len(load_tasks("builtin:everyday-val")) >= 48
    with pytest.raises(InputError, match="the built-in sets are builtin:everyday-train, builtin:everyday-val"):
        load_tasks("builtin:everyday")


def test_a_local_file_needs_no_heavy_import(write):
    code = (
        "import sys; from lit_rubric.data.loading import load_tasks; load_tasks(sys.argv[1]);"
        "print(*{'torch', 'datasets', 'huggingface_hub', 'pyarrow', 'pandas'} & set(sys.modules), end='')"
    )
    run = subprocess.run([sys.executable, "-c", code, write("a.csv", TABLE)], capture_output=True, text=True)
    assert (run.returncode, run.stdout, run.stderr) == (0, "", "")
