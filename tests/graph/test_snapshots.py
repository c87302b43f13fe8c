from hypothesis import given
from hypothesis import strategies as st

from shardflow.graph.snapshots import Journal


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(1, 200)), max_size=30))
def test_a_mark_gives_the_content_of_its_moment(bursts):
    journal = Journal()
    content = {}
    marks = []
    for first, count in bursts:
        for number in range(first, first + count):
            key = number * number % 11
            if key in content and number % 2:
                journal.remove(key)
                del content[key]
            else:
                journal.set(key, number)
                content[key] = number
        journal.compact()
        marks.append((journal.mark(), content.copy()))
    assert [mark() for mark, _ in marks] == [expected for _, expected in marks]
