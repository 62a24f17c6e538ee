"""Writes docs/config.md from the comments in conf/: python tests/config_reference.py"""

import re
from pathlib import Path

from fl_experiments.app.config.schemas.declarations import split_comment

ROOT = Path(__file__).parents[1]
CONF, PAGE = ROOT / "conf", ROOT / "docs/config.md"
INTRODUCTION = """# Config reference

Every key, with its default. Choose an option with `GROUP=OPTION`, and set its keys with `GROUP.KEY=VALUE`. A key
without a description has the meaning that torch or transformers gives it. A schedule's tick is a round, or a batch
with `interval=batch`. Replay takes the options of `optimizer` and `scheduler`, as `optimizer@replay.optimizer=adam`.

A key has the type of its default, unless the column Takes gives another. One whose default is null takes null too. A
range holds for each item of a list.

This page is made from the comments in `conf/` by `python tests/config_reference.py`.
"""


def rows(file, prefix):
    section = ""
    for line in file.read_text().splitlines():
        if not (entry := re.fullmatch(r"( *)(\w+):(?: ([^ ].*?))?(?:  # (.*))?", line)):
            continue
        indent, key, default, comment = entry.groups()
        section = section if indent else f"{key}." if default is None else ""
        if default is not None and key != "defaults" and section != "hydra.":
            clauses, meaning = split_comment(comment or "")
            takes = ", ".join(words for kind, words in clauses.items() if kind in ("type", "range"))
            if "choices" in clauses:
                choices = ", ".join(f"`{choice}`" for choice in clauses["choices"].split(" | "))
                takes = f"{takes}: {choices}" if takes else choices
            takes = re.sub(r"_(\w+)_item", r"\1 items", takes)
            shown = "required" if default == "???" else f"`{default}`"
            yield f"| `{prefix}{section}{key}` | {shown} | {takes} | {meaning.replace('|', '&#124;')} |"


def table(file, prefix):
    found = list(rows(file, prefix))
    return ["| Key | Default | Takes | Meaning |", "|---|---|---|---|", *found, ""] if found else []


def about(file):
    lines = file.read_text().splitlines()
    return " ".join(line[2:] for line in lines if re.match("# (?!@|code:|name:|symbols:|uses:)", line))


def item(file):
    return [f"**A {file.stem[1:].replace('_', ' ')}.** {about(file)}\n", *table(file, "")]


def page():
    lines = [INTRODUCTION, "## Top level\n", *table(CONF / "config.yaml", "")]
    for file in sorted(CONF.glob("_*_item.yaml")):
        lines += item(file)
    for group in sorted({file.parent for file in CONF.glob("*/**/*.yaml")}):
        name = group.relative_to(CONF).as_posix()
        lines.append(f"## {name}\n")
        for file in sorted(group.glob("*.yaml"), key=lambda file: (file.stem[0] == "_", file.stem)):
            if file.stem.endswith("_item"):
                lines += item(file)
                continue
            text = re.sub("#.*", "", file.read_text())
            shared = [each.stem[1:] for each in sorted(group.glob("_*.yaml")) if re.search(rf"\b{each.stem}\b", text)]
            title = f"**The {file.stem[1:]} keys.**" if file.stem[0] == "_" else f"**`{name}={file.stem}`**"
            also = f" Also takes the {', '.join(shared)} keys." * bool(shared)
            lines.append(f"{title} {about(file)}{also}".rstrip() + "\n")
            lines += table(file, f"{name.replace('/', '.')}.") if name != "experiment" else []
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page())
