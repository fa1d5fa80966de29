"""The manual's samples, as a reader runs them. `pages.py` says how a page marks them."""

import os
import re
import subprocess

import pytest

from manual import pages
from manual.pages import PAGES, ROOT, programs_of, run_page, samples_of

pytestmark = pytest.mark.newest

ON_ENGINES = [*pages.ON_SPARK, pages.ON_RAY, pages.ON_RAYDP, pages.ON_VINEYARD]

AROUND_THE_CPP = """
#include "roundel/group.h"
#include "roundel/loader.h"
void compute(std::vector<float>&, const roundel::Batch&);
void sample(int rank, int size, std::string secret, std::string share(const std::string&),
            ArrowArrayStream stream, std::vector<float> gradient) {
%s}
"""


# A warm Python has imported the frameworks before the program does.
warm_and_fresh = pytest.mark.parametrize(
    "warm", [True, pytest.param(False, marks=pytest.mark.exhaustive)], ids=["warm", "fresh"]
)


@warm_and_fresh
@pytest.mark.parametrize("page", [page for page in PAGES if programs_of(page) and page not in ON_ENGINES])
def test_on_local_processes(page, warm, tmp_path):
    run_page(page, tmp_path, warm)


@warm_and_fresh
@pytest.mark.spark
def test_on_spark(warm, tmp_path):
    pages.run_in_one_process(pages.ON_SPARK, tmp_path, warm)


def test_on_ray(ray_cluster, tmp_path):
    run_page(pages.ON_RAY, tmp_path, RAY_ADDRESS=ray_cluster.address)


@pytest.mark.parametrize("page", PAGES)
def test_all_python_is_labelled_and_compiles(page):
    for sample in samples_of(page):
        if sample.language == "python":
            compile(sample.code, sample.place, "exec")
        else:
            unlabelled = re.search(
                r"^(import \w|from \S+ import |def )|\b(hvd|roundel)\.\w+\(", sample.code, re.M
            )
            assert not unlabelled and not sample.language.startswith("py"), f"{sample.place} would not be run"


def test_the_cpp_sample_fits_the_headers():
    (sample,) = samples_of("docs/cpp.md", "cpp")
    command = [os.environ.get("CXX", "c++"), "-std=c++20", "-fsyntax-only", f"-I{ROOT}/include", "-xc++", "-"]
    subprocess.run(command, input=AROUND_THE_CPP % sample.code, text=True, check=True)


@pytest.mark.parametrize("code", ["print(1 + 1)  # 3", "raise SystemExit(1)"])
def test_a_wrong_sample_fails(code, tmp_path):
    (page := tmp_path / "page.md").write_text(f"# Page\n\n```python\n{code}\n```\n")
    with pytest.raises(AssertionError, match=r"did not print|failed"):
        run_page(page, tmp_path)
