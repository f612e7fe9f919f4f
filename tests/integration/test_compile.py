"""``torch.compile(fullgraph=True)`` captures the selectors and the noise, with eager's results."""

import pytest
import torch

import trl_modules as tm
from tests.conformance import cases_continuous, cases_discrete
from tests.conformance.test_rules import GREEDY, assert_same, batch, build, run

CASES = cases_discrete.CASES + cases_continuous.CASES


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_compiled_equals_eager_while_schedules_move(case):
    module, data = build(case), batch(case, (16,))
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    assert_same(run(compiled, data, GREEDY[0]), run(module, data, GREEDY[0]))
    assert_same(run(compiled, data), run(module, data))
    tm.step_schedules(module, 30)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same(run(compiled, data), run(module, data))
