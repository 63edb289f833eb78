"""Runs the manual's examples. A block that follows a file's name is added to that file."""

import re
import shutil
import subprocess
import sys

import pytest

from benchmarks.manual import with_current_tables
from paddle_kernels.builder.extensions import SOURCE_ROOT
from tests.checkout import finish

PAGES = [SOURCE_ROOT / "README.md", *sorted(SOURCE_ROOT.glob("docs/*.md"))]
PAGES += sorted(
    file
    for pattern in ("*", "ops/*")
    for file in SOURCE_ROOT.glob(f"{pattern}/README.md")
    if file.parent.name[0] != "."
)
BLOCK = re.compile(r"^(?:`(\S+)`:\n\n)?```(\w+)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def blocks_of(page):
    return BLOCK.findall((SOURCE_ROOT / page).read_text("utf-8"))


def program_of(page):
    return "".join(code for file, kind, code in blocks_of(page) if kind == "python" and not file)


def write_files(page, folder):
    for file, _, code in blocks_of(page):
        if file:
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            with (folder / file).open("a") as source:
                source.write(code)


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if program_of(page) and page.name != "new-operator.md"],
    ids=lambda page: page.name,
)
def test_python_examples(page, tmp_path):
    (tmp_path / "example.py").write_text("import zlib\n" + program_of(page))  # See install.md.
    output = subprocess.check_output([sys.executable, "example.py"], cwd=tmp_path, text=True)
    for promised in re.findall(r"^print\(.*\)  # (.*)", program_of(page), re.MULTILINE):
        assert promised in output


def test_adding_an_operator(checkout, environment):
    page = "docs/new-operator.md"
    assert sum((SOURCE_ROOT / file).is_file() for file, _, _ in blocks_of(page)) <= 4
    shutil.copy(SOURCE_ROOT / "common/cpu/cpu.cc", checkout.root / "common/cpu")
    write_files(page, checkout.root)
    checkout.python = environment
    checkout.use_real_paddle()
    # Paddle's ABI must win over the user's flags.
    finish(checkout.start_install("softsign", CXXFLAGS="-D_GLIBCXX_USE_CXX11_ABI=0"))
    (checkout.site.parent / "example.py").write_text(program_of(page))
    checkout.run_outside("example.py")
    assert "1 of 1 operators agree" in checkout.run_outside("-m", "paddle_kernels", "check")


def test_benchmark_tables_are_those_of_the_committed_results():
    page = (SOURCE_ROOT / "docs/benchmarks.md").read_text("utf-8")
    assert page == with_current_tables(page)


def test_c_program(tmp_path):
    command = [sys.executable, SOURCE_ROOT / "setup_ops.py", "library", "--cpu-only"]
    subprocess.run(command, cwd=tmp_path, check=True)
    write_files("docs/c-api.md", tmp_path)
    compiler = blocks_of("docs/c-api.md")[-1][2].split()
    subprocess.run([*compiler, "-std=c99", "-Wall", "-Werror"], cwd=tmp_path, check=True)
    assert subprocess.check_output(["./a.out"], cwd=tmp_path, text=True) == "0.2500 0.7500\n"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: f"{page.parent.name}/{page.name}")
def test_links(page):
    prose = BLOCK.sub("", page.read_text("utf-8"))
    for file, anchor in re.findall(r"\]\(([^#:)]*)(?:#([^)]+))?\)", prose):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]
