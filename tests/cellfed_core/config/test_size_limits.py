"""Oversized settings are rejected before any work that is proportional to their size."""

from functools import reduce

import pytest

from cellfed import studies
from cellfed.scenarios import load_scenario
from cellfed_core.config.loading import parse_assignments
from cellfed_core.errors import CellfedError


@pytest.mark.parametrize("template", ["{} = 1", "[{}]", "x = {{ {} = 1 }}"])
@pytest.mark.parametrize("key_segment", ["a", ' "a.b" ', "'#'"])
def test_deep_key_in_a_file_is_rejected(template, key_segment, tmp_path):
    (path := tmp_path / "deep.toml").write_text(template.format(".".join([key_segment] * 900)))
    with pytest.raises(CellfedError, match=r"deep\.toml is nested more than 32 levels"):
        load_scenario(path)


def test_dots_in_strings_and_comments_are_not_keys(tmp_path):
    dotted_name = ".".join("a" * 99)
    text = (
        f"# {dotted_name}\n[data]\n"
        f'targets = [\'{dotted_name}\', "\\"{dotted_name}", \'\'\'\n{dotted_name}\'\'\', """\n{dotted_name}"""]'
    )
    (path := tmp_path / "dots.toml").write_text(text)
    assert load_scenario(path).data.targets == [dotted_name, f'"{dotted_name}', dotted_name, dotted_name]


def test_deep_overrides_are_rejected():
    key, cyclic = ".".join("a" * 5000), {}
    cyclic["a"] = cyclic
    nested = reduce(lambda inner, _: [{"a": inner}], range(5000), 1)
    for overrides in ({key: 1}, {"training.optimizer_options": cyclic}, {"methods.ifca.clusters": nested}):
        with pytest.raises(CellfedError, match="nested more than 32 levels"):
            load_scenario("clusters", overrides)
    with pytest.raises(CellfedError, match="the value of seed is nested"):
        parse_assignments([f"seed={{{key} = 1}}"])


@pytest.mark.parametrize(("key", "value"), [("tests.min_rounds", 2**64), ("model.hidden", [8, 10**30])])
def test_integer_wider_than_64_bits_is_rejected(key, value):
    with pytest.raises(CellfedError, match=f"^{key} does not fit in a 64-bit integer"):
        load_scenario("clusters", {key: value})


def test_oversized_study_is_rejected():
    grid = dict.fromkeys(("seed", "rounds", "training.iterations", "training.batch_size"), range(1, 101))
    with pytest.raises(CellfedError, match=r"100,000,000 combinations .* limit of 50,000 runs"):
        studies.sweep("clusters", grid)
    with pytest.raises(CellfedError, match="seeds=1,000,000,000 exceed"):
        studies.sweep("clusters", {}, seeds=10**9)
    with pytest.raises(CellfedError, match="seeds=1,000,000,000 exceed"):
        studies.compare("clusters", seeds=10**9)
