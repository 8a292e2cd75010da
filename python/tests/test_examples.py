import csv
import importlib
import re
import subprocess
import sys
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

EXAMPLES = Path(__file__).parents[1] / "examples"
BENCHMARKS = Path(__file__).parents[1] / "benchmarks"
DEVICES = [
    "sim",
    pytest.param("ptx", marks=pytest.mark.ptx),
    pytest.param("gpu", marks=pytest.mark.gpu),
]


@pytest.fixture
def gpt2(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    return importlib.import_module("gpt2")


@pytest.fixture
def small_model(tmp_path):
    """One block of random weights, large enough that its layers decide what it predicts."""
    from transformers import ByT5Tokenizer, GPT2Config, GPT2LMHeadModel

    sizes = {"vocab_size": 384, "n_positions": 16, "n_embd": 128, "n_layer": 1, "n_head": 2}
    config = GPT2Config(**sizes, initializer_range=0.1, bos_token_id=1, eos_token_id=1)
    GPT2LMHeadModel(config).save_pretrained(tmp_path)
    ByT5Tokenizer().save_pretrained(tmp_path)
    return str(tmp_path)


@pytest.mark.parametrize("where", DEVICES)
def test_a_small_gpt2(gpt2, small_model, where, capsys, monkeypatch):
    arguments = ["--device", where, "--model", small_model]
    assert gpt2.main(arguments) == 0
    output = capsys.readouterr().out
    assert "4 layers swapped, 16 tokens" in output
    original, fp8 = map(float, re.findall(r"perplexity, \w+: (.*)", output))
    assert fp8 != original
    assert fp8 == pytest.approx(original, rel=0.05)

    # Its check must notice layers that are wrong.
    forward = gpt2.tilepipe.Linear.forward
    monkeypatch.setattr(gpt2.tilepipe.Linear, "forward", lambda *given: -forward(*given))
    assert gpt2.main(arguments) == 1


@pytest.mark.exhaustive
@pytest.mark.parametrize("where", DEVICES)
def test_the_real_gpt2(gpt2, where):
    assert gpt2.main(["--device", where]) == 0


@pytest.mark.parametrize("where", DEVICES)
def test_the_tensor_parallel_mlp(where):
    command = [sys.executable, EXAMPLES / "tensor_parallel_mlp.py", "--device", where]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    if where != "gpu":
        assert f"ran 2 processes over gloo, each on its own {where}:sm90" in output
    else:
        assert f"ran {torch.cuda.device_count()} processes over nccl" in output


@pytest.fixture
def benchmarks(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    return SimpleNamespace(
        **{name: importlib.import_module(name) for name in ("race", "deepgemm", "index_add")}
    )


@pytest.fixture
def place(device):
    """The scripts capture graphs, which the default stream cannot."""
    with torch.cuda.stream(torch.cuda.Stream()) if device == "cuda" else nullcontext():
        yield torch.device(device)


class FakeDeepGemm:
    """Its three calls, with their rules for layouts. Each expert's rows are all there."""

    def __init__(self, factor=1):
        self.factor = factor
        self.calls = set()

    def set_pdl(self, enabled):
        self.calls.add(enabled)

    def multiply(self, name, a, b, d):
        self.calls.add(name)
        assert a[1].stride()[-2:] == (1, (a[0].shape[-2] + 3) // 4 * 4)
        assert all(tensor.is_contiguous() for tensor in (a[0], b[0], b[1], d))
        left = a[0].double() * a[1].repeat_interleave(128, -1)
        scales = b[1].repeat_interleave(128, -1).repeat_interleave(128, -2)
        right = b[0].double() * scales[..., : b[0].shape[-2], :]
        product = left.view(*right.shape[:-2], -1, right.shape[-1]) @ right.mT
        d.copy_(self.factor * product.view(d.shape))

    def fp8_gemm_nt(self, a, b, d):
        self.multiply("dense", a, b, d)

    def m_grouped_fp8_gemm_nt_contiguous(self, a, b, d, owners):
        assert (owners.shape, owners.dtype) == (d.shape[:1], torch.int32)
        self.multiply("contiguous", a, b, d)

    def m_grouped_fp8_gemm_nt_masked(self, a, b, d, counts, expected):
        assert (*counts.shape, expected, counts.dtype) == (*d.shape[:2], torch.int32)
        self.multiply("masked", a, b, d)


def written(benchmarks, rows, place, tmp_path):
    status = benchmarks.race.write_rows(tmp_path / "rows.csv", rows, place)
    with open(tmp_path / "rows.csv") as file:
        return status, list(csv.DictReader(file))


# One device on the CPU is enough, since the kernels have their own tests.
ON_CPU_AND_GPU = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)


@ON_CPU_AND_GPU
@pytest.mark.parametrize(
    ("call", "sizes", "names"),
    [
        ("dense", (5, 192, 512), ["5x192x512", "5x192x512 constant weights"]),
        pytest.param("masked", (16, 128, 512, 2), ["2x16x128x512"], marks=pytest.mark.exhaustive),
        pytest.param(
            "contiguous", (128, 128, 512, 2), ["2x128x128x512"], marks=pytest.mark.exhaustive
        ),
    ],
)
def test_deepgemm_is_timed_beside_ours(benchmarks, place, tmp_path, call, sizes, names):
    script, fake = benchmarks.deepgemm, FakeDeepGemm()
    shape = script.Shape("fp8", *sizes)
    status, cells = written(benchmarks, script.rows_of(fake, shape, place), place, tmp_path)
    assert status == 0
    assert fake.calls == {call, False, True}
    assert [f"{row['shape']} {row['variant']}".strip() for row in cells] == names
    assert all(row["us"] and row["peer_us"] for row in cells), cells
    assert all(row["op"].startswith("sim ") == (place.type == "cpu") for row in cells)

    wrong = next(script.rows_of(FakeDeepGemm(factor=1.1), shape, place))
    assert wrong.ours.us
    assert wrong.theirs.us is None
    assert "the result is wrong" in wrong.theirs.note


class FakeCuda:
    """A clock that launches advance, and graphs that repeat the launches that they recorded."""

    def __init__(self):
        self.ms = 0
        self.log = []
        self.recording = None

    def launch(self, name, ms, effect):
        if self.recording is not None:
            self.recording.append((name, ms, effect))
            return
        self.ms += ms
        self.log.append(name)
        effect()

    def current_stream(self):
        return None

    def CUDAGraph(self):
        work = []
        return SimpleNamespace(work=work, replay=lambda: [self.launch(*each) for each in work])

    @contextmanager
    def graph(self, graph, stream):
        self.recording = graph.work
        yield
        self.recording = None

    def Event(self, enable_timing):
        event = SimpleNamespace(synchronize=lambda: None)
        event.record = lambda: setattr(event, "ms", self.ms)
        event.elapsed_time = lambda stop: stop.ms - event.ms
        return event


def test_contenders_take_turns_and_are_checked_in_their_graphs(benchmarks, monkeypatch):
    race, cuda = benchmarks.race, FakeCuda()
    monkeypatch.setattr(race, "cuda", cuda)

    def launch(name, ms, copy):
        out = torch.ones(1)
        cuda.launch(name, ms, lambda: name == "c" or out.fill_(1))
        return out

    def check(out):
        assert out.item() == 1

    work = {"a": 1, "b": 2, "c": 1}
    contenders = [race.Contender(partial(launch, *each), each[0] != "b") for each in work.items()]
    times = race.race(contenders, 2, check, torch.device("cuda"), seconds=0.008, rounds=3)
    assert [time.us for time in times] == [1000, 2000, None]
    assert "".join(cuda.log).endswith(5 * (8 * "a" + 4 * "b"))


@ON_CPU_AND_GPU
def test_index_add_is_timed_beside_ours(benchmarks, place, tmp_path, monkeypatch):
    script = benchmarks.index_add
    monkeypatch.setattr(script, "COPIES", 2)
    status, cells = written(benchmarks, script.rows_of(256, 16, place), place, tmp_path)
    assert status == 0
    assert [row["variant"] for row in cells] == ["run to run", "GPU to GPU"]
    assert all(row["us"] and row["peer_us"] for row in cells)

    monkeypatch.setattr(script.tilepipe, "scatter_add", lambda *_, **__: None)
    status, cells = written(benchmarks, script.rows_of(256, 16, place), place, tmp_path)
    assert (status, cells[0]["us"]) == (1, "")


def test_a_benchmark_without_a_gpu_is_skipped(benchmarks, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(sys, "argv", ["deepgemm.py", "--csv", str(tmp_path / "rows.csv")])
    with pytest.raises(SystemExit, match="77"):
        benchmarks.race.main("", benchmarks.deepgemm.rows)
    assert not (tmp_path / "rows.csv").exists()
