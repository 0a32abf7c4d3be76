import pytest

from llm_server.engines.transcripts import completed


def timed(*pieces):
    segments = [{"start": start, "end": end, "text": text} for start, end, text in pieces]
    return {"duration": "30", "segments": segments, "text": "".join(one[2] for one in pieces)}


@pytest.mark.parametrize(
    ("given", "plain", "expected"),
    [
        ([(0, 2, " One, two.")], "one two", [(0, 2, " One, two.")]),
        ([(0, 2, " One.")], "One. Two three.", [(0, 2, " One."), (2, 30, " Two three.")]),
        ([(9, 12, " Two.")], "One. Two.", [(0, 9, " One."), (9, 12, " Two.")]),
        ([(0, 2, " a c"), (2, 4, " e")], "a b c d e", [(0, 2, " a b c d"), (2, 4, " e")]),
        ([(0, 2, " a b c")], "a c", [(0, 2, " a b c")]),
        ([(0, 2, "你好")], "你好世界", [(0, 2, "你好"), (2, 30, "世界")]),
        (
            [(0, 5, " Start."), (20, 25, " Okay, next.")],
            "Start. A passage. OK, next.",
            [(0, 5, " Start."), (5, 20, " A passage."), (20, 25, " OK, next.")],
        ),
        (
            [(0, 5, " Start."), (20, 25, " Thank you for watching.")],
            "Start. Fees go up.",
            [
                (0, 5, " Start."),
                (5, 20, " Fees go up."),
                (20, 25, " Thank you for watching."),
            ],
        ),
        (
            [(0, 2, " A gray colour")],
            "The grey color",
            [(0, 2, " A gray colour")],
        ),
        ([], "Hello", [(0, 30, " Hello")]),
        ([], "", []),
    ],
)
def test_no_word_of_either_transcript_is_left_out(given, plain, expected):
    whole = completed(timed(*given), plain)
    assert [(one["start"], one["end"], one["text"]) for one in whole["segments"]] == expected
    assert whole["text"] == "".join(one[2] for one in expected)
