"""The manual's code runs, its links resolve, its commands parse, and its API reference is current."""

import inspect
import re
import shlex
from operator import attrgetter
from types import ModuleType

import pytest
import typer
from manual import PAGES, ROOT, blocks, run_page

import fedpoint as fp
from fedpoint.cli import app

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name
)
def test_the_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_page(page)


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.DOTALL | re.MULTILINE)


def links(page):
    targets = re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page)))
    return [target for target in targets if "://" not in target]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_the_links_resolve(page):
    for link in links(page):
        path, _, anchor = link.partition("#")
        target = page.parent / (path or page.name)
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_readme_lists_every_page():
    listed = {ROOT / link for link in links(ROOT / "README.md")}
    assert set(ROOT.glob("docs/*.md")) <= listed


def commands(page):
    """The words after `fedpoint` in each line of a shell block. Brackets mark optional words."""
    for _, text in blocks(page, "sh", "bash", "shell", "console", ""):
        for line in text.replace("\\\n", " ").splitlines():
            if match := re.match(r"\s*(?:\$ )?(?:python -m |\S*/)?fedpoint (.*)", line):
                yield shlex.split(re.sub(r"[\[\]]", "", match[1]), comments=True)


def parse(words):
    """Check the command, its options and their values, and run nothing."""
    command = typer.main.get_command(app)
    while words and words[0] in getattr(command, "commands", ()):
        command, words = command.commands[words[0]], words[1:]
    assert not hasattr(command, "commands") or words[0].startswith("--"), f"No command {words[0]}"
    if "--help" not in words:
        command.make_context("fedpoint", list(words))


@pytest.mark.parametrize("words", [words for page in PAGES for words in commands(page)], ids=" ".join)
def test_the_command_parses(words):
    parse(words)


@pytest.mark.parametrize(
    "line", ["trian", "train --round 3", "train --rounds many", "predict", "deploy start"]
)
def test_a_wrong_command_would_be_noticed(line):
    with pytest.raises(Exception, match=r"No command|No such option|not a valid|Missing"):
        parse(line.split())


def public_names(module=fp, prefix=""):
    for name in module.__all__:
        yield prefix + name
        if isinstance(member := getattr(module, name), ModuleType):
            yield from public_names(member, f"{prefix}{name}.")


def reference():
    """Each name in the API reference's first column, and its stated arguments, if any."""
    cells = re.findall(r"^\| (.*?) \|", prose(ROOT / "docs" / "api.md"), re.MULTILINE)
    return dict(re.findall(r"`fp\.([\w.]+)(\(.*?\))?`", " ".join(cells)))


def arguments(function):
    """As the reference writes them. `...` stands for a default that is made at each call, or is long."""
    words = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind is parameter.KEYWORD_ONLY and not any(word.startswith("*") for word in words):
            words.append("*")
        word = str(parameter.replace(annotation=parameter.empty)).replace("'", '"')
        words.append(re.sub(r"=(<.*|.{20,})", "=...", word))
    return [word for word in words if word != "self"]


def stated_form(function):
    """`**local` stands for the arguments that a method has unchanged from `LocalMethod`."""
    words = arguments(function)
    base = fp.methods.LocalMethod
    if isinstance(function, type) and issubclass(function, base) and function is not base:
        words = [word for word in words if word == "*" or word not in arguments(base)] + ["**local"]
        words = ["**local"] if len(words) == 2 else words
    return f"({', '.join(words)})"


def test_the_reference_has_every_public_name():
    assert set(public_names()) - reference().keys() == set()


def test_the_reference_is_current():
    members = {name: attrgetter(name)(fp) for name in reference()}
    stated = {name: text for name, text in reference().items() if text or inspect.isfunction(members[name])}
    assert stated == {name: stated_form(members[name]) for name in stated}


def test_the_main_page_explains_every_argument():
    cells = re.findall(r"^\| (.*?) \|", prose(ROOT / "docs" / "simulating.md"), re.MULTILINE)
    assert set(inspect.signature(fp.simulate).parameters) <= set(re.findall(r"`(\w+)`", " ".join(cells)))
