"""What `zdoctor probe` prints on standard output and standard error."""

from support import run


def test_the_text_report_on_a_machine_without_a_gpu(tmp_path):
    flags = ["--strategy", "ddp", "--log-dir", tmp_path]
    done = run("probe", *flags, env={"CUDA_VISIBLE_DEVICES": ""})
    assert done.returncode == 0
    [logs] = tmp_path.iterdir()
    assert "No GPU is visible" in done.stdout
    assert f"Logs: {logs}" in done.stdout
    assert "5.60 █" in done.stdout
    assert (logs / "ddp-fp32.rank1.log").exists()
    progress = done.stderr.splitlines()
    assert len(progress) == 2
    assert progress[1].startswith("[1/1] ddp fp32: pass")
