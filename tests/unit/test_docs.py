import re
import runpy

import pytest

from tests.support.processes import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
# These pass between our own processes, are set for an engine, or serve the tests.
NOT_FOR_USERS = {"HANDOVER", "LISTENER_FD", "REPORT_FD", "RESOLVED_CONFIG", "LUA"}


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text())


def anchors(page):
    titles = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def test_the_page_of_commands_is_what_the_code_makes():
    script = runpy.run_path(str(ROOT / "scripts/commands_page.py"))
    assert script["PAGE"].read_text() == script["page"](), "run scripts/commands_page.py"


def test_each_variable_that_the_code_reads_is_on_that_page():
    source = "".join(path.read_text() for path in (ROOT / "llm_server").rglob("*.py"))
    page = (ROOT / "docs/commands.md").read_text()
    ours = set(re.findall(r"LLM_SERVER_([A-Z_]+)", source)) - NOT_FOR_USERS
    names = {f"LLM_SERVER_{name}" for name in ours} | set(re.findall(r'"(HF_[A-Z_]+)"', source))
    assert len(names) > 4 and not [name for name in names if f"`{name}`" not in page]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_link_leads_somewhere(page):
    broken = []
    for link in re.findall(r'(?:\]\(|src=")(?!http)([^)"]+)', prose(page)):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert not broken


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert not [page.name for page in PAGES[2:] if f"(docs/{page.name})" not in readme]
