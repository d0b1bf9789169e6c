"""What scripts print, and whether their losses agree."""

import io
import math
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tqdm import tqdm

from jaxrig.bench import figures, losses
from jaxrig.bench.losses import Curve
from jaxrig.bench.scrape import scrape
from support import config_of

BENCH = config_of().bench


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    log = tmp_path_factory.mktemp("printed") / "log"

    def read(*lines, **patterns):
        log.write_bytes(b"\xff start\n" + "\n".join(lines).encode())
        return scrape(
            log, replace(BENCH, **{"step_pattern": None, "loss_pattern": None} | patterns)
        )

    return read


def curve(printed):
    return Curve(printed.losses, printed.loss_steps, printed.loss_rounding)


@pytest.mark.parametrize(
    "line",
    [
        "step_time=0.25 loss=1.5",
        "step 7 | Loss: 1.50 | Step time: 250 ms",
        '{"step_seconds": 2.5e-1, "loss": 1.5}',
        "\x1b[32mstep time\x1b[0m 0.25s, val_loss 9, loss 1.5\r",
        "val loss 9 train loss 1.5 eval_step_time=9 train_step_time=0.25",
        "loss_scale=1024 z_loss=0.1 train/loss=1.5 step_time_ms=250",
        "{'loss': Array(1.5, dtype=float32), 'step_time': np.float64(0.25)}",
        "step time (ms): 250 | loss/train: 1.5",
        "step_time=0.25,loss=1.5,lr=3",
        "step_time=0.25 m=3 loss=1,5",
        "loss 1.5, step time 0.25 min 0.2 max 0.3",
        "loss=1.5 steps_per_sec=4",
        "loss=1.5 at 4.0 steps/s",
        "loss = 1.5 (0.250 sec/step)",
        "iteration 5/ 10 | elapsed time per iteration (ms): 250.0 | lm loss: 1.500000E+00 |",
        "completed step: 3, seconds: 0.250, TFLOP/s/device: 9.1, total_weights: 8, loss: 1.500",
        "iter 10: loss 1.5000, time 250.00ms, mfu 31.20%",
        "step    10 | loss: 1.500000 | lr 6.0e-04 | dt: 250.00ms | tok/sec: 9.00",
        "\b\b\r\x1b[1m12/48\x1b[0m \x1b[32m━━━\x1b[0m \x1b[1m9s\x1b[0m 250ms/step - loss: 1.5000",
        "48/48 - 12s - 250ms/step - loss: 1.5000 - val_loss: 9.0000",
        "48/48 - 12s - loss: 1.5000 - 12s/epoch - 250ms/step",
        "     12/Unknown 3s 250ms/step - loss: 1.5000",
        "train:  25%|██▌       | 12/48 [00:03<00:09,  4.00it/s, loss=1.5]",
        "12it [00:03,  4.00it/s, loss=1.5]",
    ],
)
def test_step_lines_as_scripts_print_them(read, line):
    printed = read(line)
    assert (printed.seconds, printed.losses) == ([pytest.approx(0.25)], [1.5])


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("1,900.0 ms", 1.9),
        ("1,900ms", 1.9),
        ("1 900,0 ms", 1.9),
        ("1.900,0 ms", 1.9),
        ("1,900,000 µs", 1.9),
        ("0,250 s", 0.25),
        ("1.2 min", 72),
        ("1.2 minutes, loss", 72),
        ("1min 12s", 72),
        ("1m12.5s", 72.5),
        ("0:01:12.5", 72.5),
        ("0.5h", 1800),
        ("250 msec", 0.25),
        ("250 Milliseconds", 0.25),
        ("2e8 ns", 0.2),
        ("2 s 100 ms", 2),
        ("0.25 samples 3", 0.25),
        ("1.2k", None),
        ("12%", None),
        ("1.2.3", None),
    ],
)
def test_a_duration_is_read_whole_or_not_at_all(read, text, seconds):
    assert read(f"step time: {text}").seconds == pytest.approx([seconds] if seconds else [])


@given(st.floats(1e-9, 1e6), st.floats(allow_nan=False))
def test_any_printed_float_is_read_back(read, seconds, loss):
    printed = read(f"step_time: {seconds} loss: {loss}")
    assert (printed.seconds, printed.losses) == ([seconds], [loss])


@given(
    st.floats(1, 1e9),
    st.sampled_from([",.1f", "_.2f", ",.0f", ".3e"]),
    st.sampled_from(list(figures.UNITS)),
)
def test_any_format_and_unit_is_read_back(value, form, unit):
    text = format(value, form)
    expected = float(text.replace(",", "")) * figures.UNITS[unit]
    assert figures.duration(f"{text} {unit}, loss 3") == pytest.approx(expected)


@given(
    st.lists(
        st.sampled_from([*"0123456789.,:/ [e", "step_time=", "loss ", "ms/step", "it/s", "μs"])
    )
)
def test_no_line_breaks_the_reader(read, pieces):
    assert all(0 <= seconds < math.inf for seconds in read("".join(pieces)).seconds)


def test_other_times_in_the_log_are_not_mixed_in(read):
    steps = ["step_time=0.25 data_step_time=9", "eval step time: 3 s"] * 3
    assert read("first step time: 40 s", *steps, "total step time: 41 s").seconds == [0.25] * 3
    assert read("total step time: 41 s").seconds == []
    assert read("step_time=3.10", "step_time=0.00", "step_time=0.00").seconds == []


def test_a_users_pattern_replaces_the_built_in_ones(read):
    patterns = {"step_pattern": r"took (\S+) ?(\w+)?", "loss_pattern": r"err (\S+)"}
    printed = read("took 1,900.0 ms err 2 loss=9 step_time=9", "took 2 min", "took 3", **patterns)
    assert (printed.seconds, printed.losses) == (pytest.approx([1.9, 120, 3]), [2])


def real_bar(pace, steps=120, first=20.0, interval=0.1, desc=None, loss=lambda step: 9 / step):
    """What tqdm itself writes, on a made-up clock. The first step compiles."""
    clock, out = [0.0], io.StringIO()
    bar = tqdm(range(1, steps + 1), file=out, mininterval=interval, desc=desc)
    bar._time, bar.start_t, bar.last_print_t = lambda: clock[0], 0.0, 0.0
    for step in bar:
        clock[0] += first if step == 1 else pace
        if loss:
            bar.set_postfix(loss=loss(step))
    return out.getvalue()


@pytest.mark.parametrize("pace", [0.04, 0.25, 1.9])
def test_tqdms_time_leaves_out_the_compile_and_the_other_bars(read, pace):
    loading = real_bar(0.5, steps=500, desc="Loading", loss=None)
    printed = read(loading, real_bar(pace), real_bar(0.11, steps=9, loss=None))
    assert printed.seconds == [pytest.approx(pace, rel=0.01)]
    assert printed.time_errors[0] < 0.01
    assert read(loading).seconds == []


def test_a_bar_too_short_to_forget_the_compile_says_how_far_off_it_may_be(read):
    printed = read(real_bar(0.25, steps=14))
    assert printed.seconds[0] * (1 - printed.time_errors[0]) < 0.3 < printed.seconds[0]


def test_keras_gives_a_time_an_epoch_with_its_rounding(read):
    epoch = [" 1/48 ━ 9s 9s/step - loss: 3.0", "47/48 ━ 1s 2s/step - loss: 2.0"]
    closing = ["20/48 ━ 1s 3s/step - loss: 2.5", epoch[1], "48/48 ━ 99s 4s/step - loss: 2.0"]
    printed = read(epoch[0], *closing, epoch[0], *closing, "9/9 ━ 1s 7ms/step")
    assert (printed.seconds, printed.time_errors) == ([2, 2], [0.25, 0.25])


def test_bars_that_redraw_at_other_steps_agree_and_a_wrong_one_does_not(read):
    control, faster = (curve(read(real_bar(pace, interval=1))) for pace in (0.25, 0.1))
    assert losses.check([control], [faster], 1e-3) == losses.Check(None, compared=True)
    other = curve(read(real_bar(0.1, interval=1, loss=lambda step: 1 + 9 / step)))
    assert "the loss at step" in losses.check([control], [other], 1e-3).fault


def test_losses_are_matched_by_step_through_epochs(read):
    def log(every, off=0):
        steps = [(epoch, step) for epoch in (0, 1) for step in range(0, 12, every)]
        return curve(read(*(f"step {s} loss {9 - 3 * e - s / 9 + e * off:.4f}" for e, s in steps)))

    assert losses.check([log(2)], [log(3)], 1e-3) == losses.Check(None, compared=True)
    assert "step 0 of pass 2" in losses.check([log(2)], [log(3, off=0.5)], 1e-3).fault


def test_unnumbered_losses_that_differ_in_count_are_not_compared(read):
    control, arm = curve(read("loss 4", "loss 3", "loss 2")), curve(read("loss 3", "loss 1"))
    assert losses.check([control], [arm], 1e-3) == losses.Check(None, compared=False)


@pytest.mark.parametrize("prefix", ["epoch 1", "batch=32", "time per step: 3 s", "12/25/2026"])
def test_a_number_that_is_no_step_hides_no_wrong_loss(read, prefix):
    control, arm = (read(f"{prefix} loss 4", f"{prefix} loss {last}") for last in (3, 2))
    assert losses.check([curve(control)], [curve(arm)], 1e-3).fault.startswith("loss 2 is 2")


def test_a_last_printed_digit_is_no_fault(read):
    control, arm = curve(read("loss 0.012")), curve(read("loss 0.013"))
    assert losses.check([control], [arm], 1e-3).fault is None


@pytest.mark.parametrize("name", ["train_loss=", "train/loss: ", "lm_loss ", "val_loss="])
def test_a_nan_is_wrong_however_late_and_whatever_the_step(read, name):
    good = [f"step {step} {name}2.0" for step in range(1010)]
    control, arm = curve(read(*good[:5])), curve(read(*good, f"step 1010 {name}NaN"))
    assert losses.check([control], [arm], 1e-3).fault == "the loss at step 1010 is nan"
    assert losses.check([arm], [arm], 1e-3).fault  # the control's own NaN is no excuse


@pytest.mark.parametrize(
    ("got", "wrong"),
    [
        ([4.0, 3.001], False),
        ([4.0, 3.1], True),
        ([4.0, math.nan], True),
        ([None], True),
        ([], True),
    ],
)
def test_losses_against_the_control(got, wrong):
    control = Curve([4.0, 3.0])
    assert bool(losses.check([control] * 2, [control, Curve(got)], 1e-3).fault) == wrong


def test_an_unseeded_script_is_not_wrong_for_its_own_scatter():
    control = [Curve([4.0, 3.0]), Curve([4.1, 3.1])]
    assert losses.check(control, [Curve([3.9, 3.2])], 1e-3).fault is None
