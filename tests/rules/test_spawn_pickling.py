"""What a module holds when ddp_spawn pickles it for the ranks."""

from setups import lightning
from support import found


def test_a_module_list_does_not_keep_the_generator_that_filled_it(check):
    body = "def __init__(self): super().__init__(); self.a = nn.ModuleList(nn.ReLU() for _ in 'ab')"
    report = check(lightning("strategy='ddp_spawn'", body), select="spawn-unpicklable")
    assert found(report) == []
