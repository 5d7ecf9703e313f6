import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedsemi.core.errors import InputError
from fedsemi.data.scores import read_scores


def scores_of(folder, content):
    path = folder / "scores.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return [side.tolist() for side in read_scores(path)]


@pytest.mark.parametrize(
    "content",
    [
        "member,score\n0,-1.5\n1,inf\n1,1234.5\n",
        "\ufeffMember ; SCORE\r\nno;-1,5\r\n\r\nYes;Inf\r\n  \r\nyes;1.234,5\r\n;\r\n",
        "Scores, by run\n\nscore\tmember\n−1.5\tFALSE\n+inf\tTRUE\n1.2345e3\ttrue",
        'sep=,\rid,member,score,\r"a\nb",0.0,"-1,5",\rc,1.0,Infinity,\rd,1.0,"1234,5",\r',
    ],
)
def test_spellings_of_one_table(tmp_path, content):
    assert scores_of(tmp_path, content) == [[-1.5], [np.inf, 1234.5]]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("member,score\n0,1\n\n \n1,nan\n", "row 5, column 'score': 'nan' is not a number"),
        ("member,score\n0,1\n1,\n1,\n", r"row 3 \(and 1 more\), column 'score': a blank"),
        ("member,score\n0,1\n2,1\n", "row 3, column 'member': '2'"),
        ("title\nmember,score\n0,1\n1,2,5\n", "row 4 has 3 fields"),
        ("member;score\n0;1,500\n1;2,250\n", "decimal mark or a thousands mark"),
        ("member;score\n0;1,5\n0;2,5\n1;2.5\n", "row 4.*not a number"),
        ('member,score,note\n0,1,"open\n1,2,x\n1,3,y\n', "row 2.*opening quote"),
        ("0,1.5\nmember,score\n0,1\n1,2\n", "row 1 is data above the header"),
        ("member,scores\n0,1\n", "no column 'score'.*Did you mean 'scores'"),
        ("member,score,score\n0,1,2\n", "2 columns called 'score'"),
        ("member,score\n1,1\n", "no row with member = 0"),
        ("member,score", "no rows"),
        ("member,score\n", "no rows"),
        ("", "is empty"),
        ("member,score\n".encode("utf-16"), "no rows"),
    ],
)
def test_faults_are_named(tmp_path, content, words):
    with pytest.raises(InputError, match=f"scores.csv.*{words}"):
        scores_of(tmp_path, content)


@given(st.lists(st.floats(allow_nan=False), min_size=1, max_size=8), st.sampled_from([",.", ";,", "\t."]))
def test_every_float_comes_back_exactly(tmp_path_factory, values, marks):
    rows = [
        f"{side}{marks[0]}{repr(value).replace('.', marks[1])}" for side, value in [(0, 0.5), *((1, v) for v in values)]
    ]
    content = "\n".join([f"member{marks[0]}score", *rows])
    assert scores_of(tmp_path_factory.mktemp("scores"), content) == [[0.5], values]


def test_reading_scores_imports_no_torch():
    code = "import sys, fedsemi.data.scores; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
