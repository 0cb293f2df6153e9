"""A Hypothesis strategy for small manifests in every text format, with a few bytes mutated."""

from hypothesis import strategies as st

SEED_FILES = {
    "a.csv": "path,target,split,fold,object,taken_at,lat,lon,x,y,w,h\n"
    "a.jpg,0.5,train,0,o1,13/01/2024 12:05 PM,1.5,2°3'E,1,2,3,4\n"
    "b.jpg,1.5,test,1,o1,2024:01:02 12:05:00+01:00,-1,3,1,2,3,4\n",
    "b.csv": 'image;labels;date;time;bbox\na;a|b;1.2.24;12:00:01;[1, 2, 3, 4]\nb;"b";2.2.24;1:00 pm;\n',
    "c.jsonl": '{"file_name": "a.jpg", "label": [1, 2], "timestamp": 1700000000}\n'
    '{"file_name": "b", "group": 1.0}',
    "d.json": '{"images": [{"id": 1, "file_name": "a.jpg", "width": 9, "license": 1}],'
    ' "categories": [{"id": 1}], "annotations": [{"image_id": 1, "category_id": 1, "bbox": [0, 0, 1, 1]}]}',
    "e.yaml": "train: e.yaml\nval: [e.yaml]\nnames: {0: a}\n",
}
INSERTED_BYTES = b"\0\xff\n\r\t \"',;:|\\.-[]{}0129e%"
RUN_LENGTHS = (0, 1, 4, 9, 16, 400)


@st.composite
def mutated_manifests(draw):
    """Draw a (file name, content) pair. Each mutation replaces a span by a run of one byte."""
    name = draw(st.sampled_from(sorted(SEED_FILES)))
    content = bytearray(SEED_FILES[name].encode())
    mutations = st.tuples(
        st.integers(0, 200), st.integers(0, 4), st.sampled_from(INSERTED_BYTES), st.sampled_from(RUN_LENGTHS)
    )
    for start, length, byte, run_length in draw(st.lists(mutations, max_size=3)):
        content[start : start + length] = bytes([byte]) * run_length
    return name, bytes(content)
