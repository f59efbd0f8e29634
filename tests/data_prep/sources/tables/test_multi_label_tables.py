"""Tables that give an image any number of labels."""

import csv
import io
import json
import random

import pytest
from layouts import write
from making import encoded, picture

from data_prep import sources
from data_prep.errors import DataError
from data_prep.preparation import prepare
from data_prep.sources.tables.options import TableOptions

LISTS = "id,labels\n0,sea;tree\n1,sea\n2,\n3,sun;tree;sea\n"
COLUMNS = "id,tree,sun,sea\n0,1,0,1\n1,0,0,1\n2,0,0,0\n3,1,1,1\n"
EXPECTED = ["sea+tree", "sea", "", "sea+sun+tree"]


@pytest.fixture
def read(tmp_path):
    write(tmp_path, {f"images/{number}.jpg": "x" for number in range(8)})

    def read(tables, **options):
        source = write(tmp_path, tables) if isinstance(tables, dict) else write(tmp_path, {"t.csv": tables}) / "t.csv"
        return sources.read(str(source), tmp_path, None, TableOptions(**options))

    return read


def labels(listing):
    assert listing.codec.task == "multilabel"
    return ["+".join(listing.classes[number] for number in json.loads(item.annotation)) for item in listing.items]


def test_the_listing_has_rising_numbers_the_rarest_class_and_the_training_shares(read):
    listing = read("id,labels,split\n0,tree;sea,train\n1,sea,train\n2,,train\n3,sun;sea,train\n4,sun;tree,val\n")
    assert listing.classes == ["sea", "sun", "tree"]
    assert [item.annotation for item in listing.items] == ["[0, 2]", "[0]", "[]", "[0, 1]", "[1, 2]"]
    assert [item.label for item in listing.items] == [2, 0, 3, 1, 1]
    assert listing.class_shares == [0.75, 0.25, 0.25]


def as_columns(truth, names, chance):
    yes, no = chance.choice([(1, 0), (1.0, 0.0), ("TRUE", "FALSE"), ("Yes", "no"), ("x", ""), (1, ""), (1, -1)])
    names = chance.sample(names, len(names))
    rows = [[image, *(yes if name in found else no for name in names)] for image, found in truth.items()]
    return names, rows


def as_lists(truth, names, chance):
    forms = [";".join, " | ".join, ", ".join, json.dumps, repr, lambda found: repr(found).replace("', '", "' '")]
    form = chance.choice(forms)
    return [chance.choice(["labels", "Tags"])], [[image, form(found)] for image, found in truth.items()]


def as_rows(truth, names, chance):
    return ["Label"], [[image, name] for image, found in truth.items() for name in found or [""]]


def saved(form, truth, names, chance):
    """Write a labelling in one form, as some user might save it."""
    headings, rows = form(truth, names, chance)
    spell = chance.choice(["{}", "{}.png", "images/{}.png", "./images/{}.png", "images\\{}.PNG"])
    header = [chance.choice(["Filenames", "path", "ID"]), *headings]
    rows = [[spell.format(image), *cells] for image, *cells in chance.sample(rows, len(rows))]
    if chance.random() < 0.5:
        header += ["width", "site"]
        rows = [[*row, 640, chance.choice(["north", "south"])] for row in rows]
    empty = [""] * len(header)
    above = chance.choice([[], [["Survey"], []], [["Survey", *empty[1:]], empty]])
    pad = chance.choice(["{}", " {} "])
    text = io.StringIO()
    table = [*above, header, *rows[:2], empty, *rows[2:]]
    csv.writer(text, delimiter=chance.choice(",;\t|")).writerows([map(pad.format, row) for row in table])
    return text.getvalue().encode(chance.choice(["utf-8", "utf-8-sig", "utf-16"]))


def random_labelling(chance):
    names = chance.sample(
        ["sea", "Sun", "hot dog", "dog", "café", "camera", "box", "T-shirt/top"], chance.randint(3, 5)
    )
    drawn = [names, names[:2], names[1:], *(chance.sample(names, chance.randint(0, 3)) for _ in range(9))]
    return {f"im{number}": found for number, found in enumerate([*drawn, []])}, names


def test_every_form_of_a_labelling_gives_the_same_listing(tmp_path):
    write(tmp_path, {f"images/im{number}.png": "x" for number in range(13)})
    for seed in range(25):
        chance = random.Random(seed)
        truth, names = random_labelling(chance)
        listings = []
        for form in (as_columns, as_lists, as_rows):
            file = write(tmp_path, {"t.csv": saved(form, truth, names, chance)}) / "t.csv"
            listing = sources.read(str(file), tmp_path)
            assert listing.classes == sorted(names), seed
            assert labels(listing) == ["+".join(sorted(truth[image])) for image in sorted(truth)], seed
            listings.append((listing.items, listing.class_shares))
        assert listings[0] == listings[1] == listings[2], seed


def test_every_form_and_their_folder_give_the_same_fingerprint(tmp_path):
    chance = random.Random(0)
    truth, names = random_labelling(chance)
    files = {f"images/{image}.png": encoded(picture(seed=number)) for number, image in enumerate(truth)}
    tables = {f"{form.__name__}.csv": saved(form, truth, names, chance) for form in (as_columns, as_lists, as_rows)}
    root = write(tmp_path / "set", files | tables)
    manifests = [prepare(root / name, tmp_path / f"out{name}") for name in ["", *tables]]
    assert manifests[0].task == "multilabel" and manifests[0].splits["val"] > 0
    assert len({manifest.fingerprint for manifest in manifests}) == 1


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("id,tags\n0,haze primary\n1,clear primary water\n2,cloudy\n3,clear primary\n4,haze primary water\n5,primary\n",
         ["haze+primary", "clear+primary+water", "cloudy", "clear+primary", "haze+primary+water", "primary"]),
        ("id,label\n0,a\n1,b\n2,c\n3,a b\n4,b c\n5,c a\n", ["a", "b", "c", "a+b", "b+c", "a+c"]),
        ('id,labels\n0,"tench, Tinca;carp"\n1,carp\n2,"tench, Tinca"\n', ["carp+tench, Tinca", "carp", "tench, Tinca"]),
        ('id,labels\n0,"[10, 2]"\n1,[2]\n2,[10]\n3,[]\n', ["2+10", "2", "10", ""]),
        ('id,labels\n0,"[0, 1, 1]"\n1,"[1, 0, 0]"\n', ["1+2", "0"]),
        ("image,0,1\n0.jpg,1,1\n1.jpg,0,1\n2.jpg,1,0\n", ["0+1", "1", "0"]),
        ("id,label_a,label_b,blurred\n0,1,1,0\n1,0,1,1\n2,1,0,0\n", ["label_a+label_b", "label_b", "label_a"]),
        ("id,a,b,is_valid,fold,never\n0,1,1,0,1,0\n1,0,1,1,0,0\n2,1,0,0,0,0\n", ["a+b", "b", "a"]),
        ("id,a,b\n0,1,0\n1,0,1\n2,0,0\n3,0,0\n4,0,0\n", ["a", "b", "", "", ""]),
        ("id,label,confidence\n0,a,1\n0,b,1\n1,a,0\n1,b,1\n2,a,0\n2,b,0\n", ["a+b", "b", ""]),
    ],
)  # fmt: skip
def test_further_forms(read, text, expected):
    assert labels(read(text)) == expected


@pytest.mark.parametrize(
    ("text", "classes"),
    [
        ("id,b,a\n0,1,0\n1,0,1\n2,1,0\n", ["a", "b"]),
        ("id,b,a\n0,yes,no\n1,no,yes\n2,yes,no\n", ["a", "b"]),
        ("id,label\n0,a\n0,a\n1,b\n1,b\n2,b\n2,b\n", ["a", "b"]),
        ("id,labels\n0,hot dog\n1,dog\n2,apple pie\n", ["apple pie", "dog", "hot dog"]),
        ("id,label,dark,blurred\n0,a,1,1\n1,b,0,1\n2,b,0,0\n", ["a", "b"]),
    ],
)
def test_one_label_for_each_image_is_classification(read, text, classes):
    listing = read(text)
    assert (listing.codec.task, listing.classes) == ("classification", classes)


@pytest.mark.parametrize(
    ("text", "message", "expected"),
    [
        (
            "id,label\n0,a\n1,a\n1,b\n2,b\n",
            "line 4: .* on line 3.*Only 1 of 3 images.*3 images and 5%",
            ["a", "a+b", "b"],
        ),
        ("id,label\n0,a;b\n1,a\n2,b\n2,a\n", "line 5: .* its rows must agree", ["a+b", "a", "a+b"]),
        ("id,label\n0,hot dog\n1,\n2,b\n", "line 3: the label is empty", ["hot dog", "", "b"]),
        ("id,a,b\n0,1,0\n1,0,0\n2,0,1\n", "line 3: the label is empty", ["a", "", "b"]),
        ("id,label\n0,hot\n1,dog\n2,hot dog\n", "such as 'hot dog'", ["hot", "dog", "dog+hot"]),
    ],
)
def test_what_may_be_a_slip_is_refused_unless_multi_label_is_asked_for(read, text, message, expected):
    with pytest.raises(DataError, match=f"{message}.*--multi-label"):
        read(text)
    assert labels(read(text, multi_label=True)) == expected


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("-1.0", "line 3: 'sun' is '-1.0', which marks an uncertain label"),
        ("?", "line 3: 'sun' is '\\?', which is neither"),
    ],
)
def test_a_cell_that_is_neither_yes_nor_no_is_named(read, cell, message):
    with pytest.raises(DataError, match=message):
        read(COLUMNS.replace("1,0,0,1", f"1,0,{cell},1") + "4,1,1,0\n")


@pytest.mark.parametrize("names", ["sun,sea", "Sea, SUN", "3,4", "sun..sea"])
def test_the_option_names_several_columns(read, names):
    assert labels(read(COLUMNS, label_column=names)) == ["sea", "sea", "", "sea+sun"]


def test_a_named_column_is_read_instead_of_the_others(read):
    text = "id,label,seen,a,b\n0,m,p;q,1,1\n1,o,p,0,1\n2,o,q,1,0\n"
    assert "Did not take 'a', 'b' as labels" in read(text).warnings[0]
    assert labels(read(text, label_column="seen")) == ["p+q", "p", "q"]
    assert labels(read(text, label_column="a,b")) == ["a+b", "b", "a"]


def test_single_label_is_never_overruled(read):
    with pytest.raises(DataError, match="line 2: the image has several labels"):
        read(COLUMNS, single_label=True)


def test_a_split_whose_table_alone_would_be_single_label(read):
    listing = read({"train.csv": COLUMNS, "val.csv": "id,tree,sun,sea\n4,1,0,0\n5,0,0,0\n6,1,0,0\n"})
    assert labels(listing) == [*EXPECTED, "tree", "", "tree"]
    assert listing.class_shares == [0.75, 0.25, 0.5]


def test_tables_that_disagree_are_refused_with_an_example(read):
    assert labels(read({"a.csv": COLUMNS, "b.csv": LISTS})) == EXPECTED
    with pytest.raises(DataError, match="1 image.*images/1.jpg has 'sea' in a.csv, and 'sun' in b.csv"):
        read({"a.csv": COLUMNS.replace(",1", ",yes"), "b.csv": LISTS.replace("1,sea", "1,sun")})


def test_marks_beside_a_single_label_table_are_a_rival(read):
    with pytest.raises(DataError, match=r"several tables \(a.csv, b.csv\); give one of them"):
        read({"a.csv": COLUMNS.replace(",1", ",yes"), "b.csv": "id,label\n0,p\n1,q\n2,p\n3,q\n"})


def test_a_split_whose_table_fills_only_one_of_the_columns(read):
    listing = read({"train.csv": COLUMNS, "val.csv": "id,tree,sun,sea\n4,x,,\n5,,,\n6,x,,\n"})
    assert labels(listing) == [*EXPECTED, "tree", "", "tree"]


def test_a_cell_that_may_be_a_list_is_refused_with_both_options(read):
    text = "id,label\n0,a\n1,a\n2,b;c\n"
    with pytest.raises(DataError, match="such as 'b;c'.*--multi-label.*--single-label"):
        read(text)
    assert labels(read(text, multi_label=True)) == ["a", "a", "b+c"]
