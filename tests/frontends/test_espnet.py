"""ESPnet's recipes and training configs."""

from support import found


def test_a_kaldi_style_recipe_passes_its_options_on(check):
    files = {
        "run.sh": "./asr.sh --asr-config conf.yaml --ngpu 4",
        "asr.sh": "ngpu=1\nasr_config=\n. utils/parse_options.sh\npython -m espnet2.bin.asr_train "
        "--config $asr_config --ngpu $ngpu",
        "conf.yaml": "batch_type: sorted\nbatch_size: 2\nmax_epoch: 1",
    }
    assert found(check(files)) == ["error espnet-batch-below-ranks"]


def test_lightning_conf_is_listed_as_not_checked(check):
    config = "max_epoch: 2\nlightning_conf: {strategy: fsdp, gradient_clip_val: 1.0}\n"
    [unchecked] = check({"train.yaml": config}).unchecked
    assert "lightning_conf" in unchecked.reason
