"""Small stages for the tests' workflows, and a reader of their reports."""

import html.parser

import yaml
from making import SMALL

TINY = {key: yaml.safe_load(value) for key, value in (pair.split("=") for pair in SMALL)}
TRAIN = {"run": "train", "recipe": "quickstart", "data.path": "${data}"}
SCORE = {"run": "evaluate", "model": "${model}", "data": "${data}"}


class Page(html.parser.HTMLParser):
    def __init__(self, file):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(file.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data
