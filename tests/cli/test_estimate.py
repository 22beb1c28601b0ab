"""`python -m mxshard.estimate`."""

import json

import pytest

from mxshard.cli.estimate_program import main, read_shape
from mxshard.cli.step_model import Options, Workload, estimate

LLAMA_3_8B = {
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": None,
    "vocab_size": 128256,
}


@pytest.fixture
def config(tmp_path):
    (path := tmp_path / "config.json").write_text(json.dumps(LLAMA_3_8B))
    return path


def test_a_config_gives_the_models_matrices_however_it_is_saved(config):
    shape = read_shape(str(config.parent))
    assert shape.layers * shape.in_layer + shape.in_root == 8_030_261_248 - 65 * 4096  # less the norms
    for encoding in ("utf-8-sig", "utf-16"):
        config.write_text(json.dumps({"text_config": LLAMA_3_8B}), encoding)
        assert read_shape(str(config)) == shape
    config.write_text(json.dumps(LLAMA_3_8B | {"model_type": "gemma2"}))
    assert read_shape(str(config)).in_root * 2 == shape.in_root


def test_a_slow_link_gains_what_the_bytes_say(config):
    shape, job = read_shape(str(config))._replace(vocab=1), Workload(256, 256, 8, 8, 1e8, 1e8, 0, 0)
    set_ups = Options(), Options(True), Options(True, True)
    plain, weights, both = (estimate(shape, job, options).expected for options in set_ups)
    assert (plain / weights, plain / both) == pytest.approx((8 / 6, 8 / 3.03), 0.01)


@pytest.mark.parametrize(
    ("flags", "bound"), [("", "GPU"), ("--tokens 128 --ranks 1", "host"), ("--ranks 64 --network 5", "link")]
)
def test_it_prints_each_option_and_what_bounds_it(config, capsys, flags, bound):
    main([str(config), *flags.split()])
    _, *rows = capsys.readouterr().out.splitlines()
    assert len(rows) == 6 and all(row.endswith(bound) for row in rows) and " 1.00 " in rows[0]


def test_fp8_costs_and_gains_nothing_if_no_layer_is_wide_enough(config, capsys):
    config.write_text(json.dumps(LLAMA_3_8B | {"hidden_size": 576, "num_attention_heads": 9}))
    shape, job = read_shape(str(config)), Workload(256, 256, 8, 8, 1e11, 1e11, 0, 0.01)
    assert estimate(shape, job, Options(True, fp8=True)) == estimate(shape, job, Options(True))
    main([str(config)])
    assert 'compute="fp8" changes nothing here' in capsys.readouterr().out


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        (json.dumps(LLAMA_3_8B), "--ranks 12", "multiple of --ranks-per-node"),
        (json.dumps(LLAMA_3_8B), "--network nan", "--network: must be a number above zero"),
        (json.dumps(LLAMA_3_8B | {"moe_num_experts": 8}), "", "mixture of experts"),
        (json.dumps({"n_layer": 12}), "", "num_hidden_layers is None"),
        ("[]", "", "no JSON object"),
        ("{", "", "cannot estimate"),
    ],
)
def test_bad_input_is_named(config, capsys, text, flags, message):
    config.write_text(text)
    with pytest.raises(SystemExit) as stop:
        main([str(config), *flags.split()])
    assert stop.value.code and message in capsys.readouterr().err
