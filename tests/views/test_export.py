import csv
import io
from datetime import UTC, datetime

from hypothesis import given
from hypothesis import strategies as st

from nodeops.views.export import to_csv


def test_formulas_stay_text_and_numbers_stay_numbers():
    rows = [("=1+1", -3, None, datetime(2025, 3, 7, tzinfo=UTC)), (" @SUM(A1)", 0.5, "a,b", "-x")]
    assert to_csv(("+name", "n", "note", "at"), rows).splitlines() == [
        "'+name,n,note,at",
        "'=1+1,-3,,2025-03-07T00:00:00+00:00",
        "' @SUM(A1),0.5,\"a,b\",'-x",
    ]


@given(st.lists(st.text(st.sampled_from('=+-@\t\r\n", a')), min_size=2, max_size=2))
def test_no_text_starts_a_formula_or_a_row_of_its_own(row):
    _, read = csv.reader(io.StringIO(to_csv("ab", [row]), newline=""))
    assert len(read) == 2
    assert not any(field.lstrip().startswith(tuple("=+-@")) for field in read)
