"""The advice of fsdp-norm-clipping, run on real Lightning."""

from support import ROOT


def test_the_advised_way_to_clip_by_norm_under_fsdp_works(replay, check, tmp_path):
    code = """
        from toy import Toy, fit

        class Clipped(Toy):
            def configure_gradient_clipping(self, optimizer, gradient_clip_val, **_):
                print("norm:", self.trainer.model.clip_grad_norm_(gradient_clip_val))

        fit(Clipped(), strategy="fsdp", gradient_clip_val=1.0, enable_checkpointing=False)
    """
    report = check({"train.py": code, "toy.py": (ROOT / "rules" / "toy.py").read_bytes()})
    failure, output = replay(tmp_path)
    assert (report.findings, failure, "norm:" in output) == ([], None, True)
