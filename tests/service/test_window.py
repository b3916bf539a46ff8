import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from feedline.pipeline.chunk import as_array, compact
from feedline.worker.window import Cache, Window, filled

positions = st.sets(st.integers(0, 30)).map(lambda each: compact(np.array(sorted(each), int)))


@given(st.lists(positions, max_size=6), positions, st.integers(0, 31), st.booleans())
def test_a_window_gives_what_it_still_holds_up_to_the_first_gap(chunks, wanted, computed, small):
    window, cache = Window(), Cache(0 if small else 10**6)
    chunks = [as_array(chunk).tolist() for chunk in chunks if len(chunk)]
    for chunk in chunks:
        cache.add(window, compact(np.array(chunk)), [("kept", p) for p in chunk])
    held = set().union(*(chunks[-2:] if small else chunks))
    found, missing = window.lookup(wanted)
    assert list(missing) == [p for p in wanted if p not in held]
    end = missing[computed] if computed < len(missing) else 99
    expected = [("kept" if p in held else "new", p) for p in wanted if p < end]
    elements, hits = filled(found, [("new", p) for p in missing[:computed]], len(wanted))
    assert elements == expected and hits == sum(kind == "kept" for kind, _ in expected)
