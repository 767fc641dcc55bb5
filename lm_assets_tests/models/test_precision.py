import pytest

from lm_assets.models.hardware import precision


def resolve_auto():
    return precision.resolve_precision.__wrapped__("auto")


@pytest.mark.parametrize(
    ("flags", "expected"), [("avx2 fma", "fp32"), ("avx2 avx512_bf16", "bf16"), ("amx_bf16 avx2", "bf16")]
)
def test_a_cpu_gets_bf16_only_where_it_is_native(monkeypatch, tmp_path, flags, expected):
    (tmp_path / "cpuinfo").write_text(f"processor\t: 0\nflags\t\t: {flags}\n")
    monkeypatch.setattr(precision, "_CPU_INFO", tmp_path / "cpuinfo")
    monkeypatch.setattr(precision, "_GPU_DRIVERS", ())
    assert resolve_auto() == expected


def test_the_choice_is_the_one_torch_would_make(monkeypatch, tmp_path):
    chosen = resolve_auto()
    monkeypatch.setattr(precision, "_CPU_INFO", tmp_path / "absent")
    assert resolve_auto() == chosen
