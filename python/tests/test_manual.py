"""The Python and shell code in the README and the manual runs, and prints what the pages show."""

import functools
import re

import pytest
from manual import PAGES, Block, blocks_of, matches, run_page, unmet_needs

BLOCKS = [block for page in PAGES for block in blocks_of(page)]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """Runs each page once for each device."""

    @functools.cache
    def run(page, device):
        return run_page(
            [block for block in BLOCKS if block.page == page], tmp_path_factory.mktemp("page"), device
        )

    return run


@pytest.mark.parametrize("block", [block for block in BLOCKS if not block.file or block.output], ids=str)
def test_a_block_runs_and_prints_what_is_shown(block, device, results):
    result = results(block.page, str(device))[block]
    if result.skipped_for:
        pytest.skip(f"needs {result.skipped_for}")
    if result.failure:
        pytest.fail(f"{result.failure}\n{result.printed}", pytrace=False)
    if block.output and not matches(block.output, result.printed, str(device)):
        pytest.fail(f"the page shows:\n{block.output}\nbut it printed:\n{result.printed}", pytrace=False)


@pytest.mark.parametrize("block", [block for block in BLOCKS if block.file and not block.output], ids=str)
def test_a_file_with_no_output_is_run_or_imported(block):
    code = "".join(other.code for other in BLOCKS if other.page == block.page)
    module = block.file.removesuffix(".py")
    assert re.search(rf"^((python|pytest) .*{block.file}|(from|import) {module}\b)", code, re.MULTILINE)


def test_every_block_of_python_is_found():
    fences = sum(page.read_text().count("```py") for page in PAGES)
    assert sum(block.language == "python" for block in BLOCKS) == fences > 0


def python_blocks(*codes):
    return [Block("page.md", line, "python", code + "\n", None) for line, code in enumerate(codes)]


def test_each_block_gets_its_own_output_and_failure(tmp_path):
    first, second, third = blocks = python_blocks("print(1)", "print(2); 1 / 0", "print(3)")
    results = run_page(blocks, tmp_path, "host")
    assert [results[block].printed for block in blocks] == ["1\n", "2\n", ""]
    assert results[first].failure is None
    assert "ZeroDivisionError" in results[second].failure
    assert results[third].failure == "the script ended in page.md:1"


def test_only_blocks_that_state_their_needs_are_skipped():
    blocks = python_blocks(
        "# Needs a GPU.\nimport os",
        "# Needs a library.\nimport no_such_library as library",
        "# Needs a library.\nlibrary.call()",
        "# Needs a library.\nimport sys",
        "import no_such_library",
    )
    for device, first in (("host", "a GPU"), ("cuda:0", None)):
        unmet = unmet_needs(blocks, device)
        assert list(map(unmet.get, blocks)) == [first, "no_such_library", "no_such_library", None, None]


def test_output_must_match_apart_from_what_is_marked():
    assert matches("[1.5] in ... s on cuda:0\n", "[1.5] in 0.2 s on host \n", "host")
    for printed in ("[125] in 2 s on host", "[1.5] in 2 s on cuda:0", "[1.5] in 2 s on host\nmore"):
        assert not matches("[1.5] in ... s on cuda:0\n", printed, "host")
