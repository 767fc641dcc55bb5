"""Images as users write them, and the rows that are refused."""

import base64
import hashlib
import json
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image
from transformers import AutoTokenizer

from lm_assets.data.dataset.index import Segment
from lm_assets.data.images.decoding import decode_image
from lm_assets.data.images.media import Media
from lm_assets.data.images.reading import ImageReader, folder_of
from lm_assets.data.limits import BadRow
from lm_assets.data.readers.source_file import SourceFile
from lm_assets.errors import UserError
from lm_assets.models.batching.prefix_trees import distinct_tokens
from lm_assets.recipe.schema import Source
from lm_assets.training.objectives.reference import content_key
from lm_assets_tests.images import vlms
from lm_assets_tests.project import trained_text

FIG = vlms.encoded(vlms.picture(0))
SHA, BASE64 = hashlib.sha256(FIG).hexdigest(), base64.b64encode(FIG).decode()
REPLY = {"role": "assistant", "content": "A fig."}
PLAIN = {"prompt": "What?", "completion": "A fig."}


def asking(part, **fields):
    return {
        "messages": [{"role": "user", "content": [part, {"type": "text", "text": "What?"}]}, REPLY],
        **fields,
    }


def with_pictures(project, rows):
    project.write("data/fig.png", FIG)
    project.write("data/plum.png", vlms.encoded(vlms.picture(1)))
    project.write("data/rows.jsonl", rows)
    return project


def test_every_form_gives_the_same_example(project):
    url = f"data:image/png;base64,{BASE64}"
    sharegpt = [{"from": "human", "value": "<image>What?"}, {"from": "gpt", "value": "A fig."}]
    gemini = [{"inlineData": {"mimeType": "image/png", "data": BASE64}}, {"text": "What?"}]
    rows = [
        asking({"type": "image"}, images=["fig.png"]),
        asking({"type": "image", "text": None}, image="./fig.png"),
        {"conversations": sharegpt, "image": "fig.png"},
        {"instruction": "<image>What?", "output": "A fig.", "images": ["fig.png"]},
        *(asking({"type": "image", key: value}) for key, value in (("path", "fig.png"), ("base64", BASE64))),
        *(asking({"type": "image", key: url}) for key in ("url", "image")),
        asking({"type": "image_url", "image_url": {"url": url}}),
        asking({"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": BASE64}}),
        {"contents": [{"role": "user", "parts": gemini}, REPLY]},
        {"messages": [{"role": "user", "content": "What?", "images": [BASE64]}, REPLY]},
        {"messages": json.dumps(asking({"type": "image"})["messages"]), "images": '["fig.png"]'},
    ]
    with_pictures(project, rows)
    project.write("data/deep/table.csv", "filename,question,answer\n..\\fig.png,What?,A fig.\n")
    pq.write_table(
        pa.Table.from_pylist([PLAIN | {"image": {"bytes": FIG, "path": "x"}}]),
        project.path / "data/t.parquet",
    )
    project.write("data/scans.tsv", "scan\tq\ta\nfig.png\tWhat?\tA fig.\n")
    named = {"path": "data/scans.tsv", "columns": {"image": "scan", "prompt": "q", "completion": "a"}}
    examples = project.recipe(data={"sources": ["data", named]}).examples()
    assert len(examples) == len(rows) + 3
    assert len({json.dumps([e["input_ids"], e["loss_mask"], e["images"]]) for e in examples}) == 1
    assert examples[0]["images"][0]["sha256"] == SHA
    assert project.manifest("training_set")["metrics"]["unused_fields"] == []


@pytest.mark.parametrize(
    ("recipe", "row", "answers"),
    [
        ({"output": {"labels": True}}, {"file_name": "fig.png", "label": "fig"}, ["fig"]),
        ({"output": {"labels": True}}, {"file_name": "fig.png", "text": "Ripe?", "label": "yes"}, ["yes"]),
        ({}, {"file_name": "fig.png", "text": "A fig."}, ["A fig."]),
        ({}, {"image": "fig.png", "question": "", "answer": "A fig."}, ["A fig."]),
        (
            {"objective": {"type": "dpo"}},
            {"image": "fig.png", "chosen": "Fig", "rejected": "No"},
            ["Fig", "No"],
        ),
        (
            {"objective": {"type": "dpo"}},
            {"chosen": asking({"type": "image", "path": "fig.png"})["messages"]}
            | {
                "rejected": [
                    asking({"type": "image", "path": "fig.png"})["messages"][0],
                    REPLY | {"content": "No"},
                ]
            },
            ["A fig.", "No"],
        ),
        ({"objective": {"type": "kto"}}, PLAIN | {"images": ["fig.png"], "label": False}, ["A fig."]),
        (
            {"objective": {"type": "grpo", "rewards": ["exact_match"]}},
            {"image": "fig.png", "answer": "fig"},
            [],
        ),
    ],
)
def test_each_form_of_row(project, recipe, row, answers):
    examples = with_pictures(project, [row]).recipe(**recipe).examples()
    tokenizer = AutoTokenizer.from_pretrained(project.model)
    trained = [text.removesuffix("<|im_end|>") for e in examples for text in trained_text(tokenizer, e)]
    assert trained == answers
    assert [[image["sha256"] for image in e["images"]] for e in examples] == [[SHA]] * max(len(answers), 1)


def test_placeholders_are_never_targets_and_text_cannot_forge_one(project):
    rows = [PLAIN | {"image": "fig.png"}, {"prompt": "Which tag?", "completion": "Use <image> in SVG."}]
    seen, text = with_pictures(project, rows).recipe(data={"train_on": "all"}).examples()
    placeholder = AutoTokenizer.from_pretrained(project.model).convert_tokens_to_ids("<image>")
    ids, mask = np.array(seen["input_ids"]), np.array(seen["loss_mask"])
    assert (ids == placeholder).any() and not mask[ids == placeholder].any() and mask[1] and mask[-3]
    assert placeholder not in text["input_ids"]


def test_rows_that_differ_only_in_their_picture_share_only_their_leading_text(project):
    long = "Describe this picture in a sentence that has more than thirteen words in it, please."
    rows = [
        {"prompt": long, "completion": "A fig.", "image": name} for name in ("fig.png", "plum.png", "fig.png")
    ]
    with_pictures(project, rows)
    for method in ("exact", "near"):
        assert [e["row"] for e in project.recipe(data={"deduplicate": method}).examples()] == [1, 2]
    project.write("test.jsonl", [rows[0] | {"image": "data/fig.png"}])
    for held_out in ({"data": {"exclude": ["test.jsonl"]}}, {"evaluation": [{"source": "test.jsonl"}]}):
        assert [e["row"] for e in project.recipe(**held_out).examples()] == [2]
    assert [e["split"] for e in project.recipe(data={"validation": 1}).examples()] == [
        "train",
        "validation",
        "train",
    ]

    ids = np.array([1, 2, 3, 9, 9, 4, 5])
    fig, plum = (Segment(ids, ids == 5, media=(Media(name, "", 3, 5, 2),)) for name in ("fig", "plum"))
    assert (distinct_tokens([fig, plum]), distinct_tokens([fig, fig])) == (3 + 2 * 4, 7)
    assert content_key(fig) != content_key(plum)


@pytest.mark.parametrize(
    ("row", "recipe", "fault"),
    [
        (PLAIN | {"image": "gone.png"}, {}, "its image `gone.png` is missing; add it"),
        (PLAIN | {"image": "cut.png"}, {}, "`cut.png` is broken"),
        (PLAIN | {"image": "rows.jsonl"}, {}, "is not a picture"),
        (PLAIN | {"image": "huge.png"}, {}, "limit of 64,000,000 pixels; scale it down"),
        (
            PLAIN | {"image": "http://127.0.0.1:9/a.png?key=secret"},
            {},
            r"a.png` is on .*fetch_from: \[127.0.0.1",
        ),
        (PLAIN | {"prompt": "<image><image>", "image": "fig.png"}, {}, "2 image markers for 1 image"),
        (PLAIN | {"prompt": "<image>What?"}, {}, "1 image marker for 0 images"),
        (
            {"messages": [REPLY | {"role": "user"}, REPLY | {"images": ["fig.png"]}]},
            {},
            "message of the assistant",
        ),
        (PLAIN | {"images": ["fig.png"] * 9}, {"data": {"max_length": 160}}, "would cut it within an image"),
    ],
)
def test_a_bad_row_is_named_with_its_fix(project, row, recipe, fault):
    project.write("data/cut.png", FIG[:-200])
    if row.get("image") == "huge.png":
        project.write("data/huge.png", vlms.encoded(Image.new("1", (8001, 8000))))
    with pytest.raises(UserError, match=f"data/rows.jsonl, row 2: .*{fault}"):
        with_pictures(project, [PLAIN | {"image": "fig.png"}, row]).recipe(**recipe).build()


@pytest.mark.parametrize("row", [PLAIN | {"image": "fig.png"}, asking({"type": "image", "path": "fig.png"})])
def test_a_model_that_cannot_see_is_refused(project, llama, row):
    with pytest.raises(
        UserError, match=r"row 1: has an image, and the model cannot see \(a `llama` has no vision"
    ):
        with_pictures(project, [row]).recipe(model={"name": str(llama)}).build()


def test_a_url_is_fetched_only_from_a_host_that_the_recipe_allows(project):
    class Handler(SimpleHTTPRequestHandler):
        def do_GET(self):
            if self.path != "/moved":
                return super().do_GET()
            self.send_response(302)
            self.send_header("Location", f"http://localhost:{server.server_port}/fig.png")
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=project.path / "data")) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        names = ("fig.png", "moved", "gone.png")
        with_pictures(
            project, [PLAIN | {"image": f"http://127.0.0.1:{server.server_port}/{n}"} for n in names]
        )
        project.recipe(images={"fetch_from": ["127.0.0.1"]}, data={"allow_bad_rows": 0.9})
        try:
            (example,), (moved, gone) = project.examples(), project.removed()
        finally:
            server.shutdown()
    assert example["images"][0]["sha256"] == SHA
    assert "is on localhost" in moved["reason"] and "404" in gone["reason"]


def test_neither_a_hub_dataset_nor_a_request_can_name_a_file_here(tmp_path):
    (path := tmp_path / "fig.png").write_bytes(FIG)
    file = SourceFile(
        tmp_path / "a.csv", "hf://datasets/us/figs/train/a.csv", Source("x"), "train", commit="a" * 40
    )
    for reader in (ImageReader(folder_of(file)), ImageReader()):
        for name in (str(path), path.as_uri(), f"../../{path.name}", "~/fig.png"):
            with pytest.raises(BadRow, match=r"lies outside its dataset|none is read here"):
                reader.load(name, print)


def test_a_folder_laid_out_for_datasets_gives_its_train_split(project):
    for split in ("train", "test"):
        project.write(f"data/{split}/{split}.png", vlms.encoded(vlms.picture(len(split))))
        project.write(f"data/{split}/metadata.csv", f"file_name,label\n{split}.png,fig\n")
    for source in ("data", {"dataset": "data"}):
        examples = project.recipe(data={"sources": [source]}).examples()
        assert [Path(e["source"]).parent.name for e in examples] == ["train"]


def test_an_image_is_decoded_as_a_viewer_shows_it():
    def shown(image, kind="PNG", **options):
        return np.asarray(decode_image(vlms.encoded(image, kind, **options))).astype(int)

    upright, exif = vlms.picture(0), Image.Exif()
    exif[0x0112] = 6  # The camera was turned, and a viewer turns the picture clockwise.
    assert (shown(upright.rotate(90, expand=True), exif=exif) == np.asarray(upright)).all()
    assert (shown(upright, "WEBP", lossless=True) == np.asarray(upright)).all()
    assert (shown(Image.new("RGBA", (2, 2), (9, 9, 9, 0))) == 255).all()
    assert (shown(Image.new("P", (2, 2), 0), transparency=0) == 255).all()
    assert (shown(Image.fromarray(np.full((2, 2), 0x8000, np.uint16))) == 128).all()
    assert abs(shown(Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "JPEG") - (255, 0, 0)).max() < 3
