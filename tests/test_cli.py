"""Commands, exit codes and formats."""

import json
import math
import shlex
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
from models import CONFIGS, LAYERS, Net, check, mlp
from torch import nn

import initcheck
from initcheck.report import ci
from initcheck.report.report import Report
from initcheck.schemes.advice import ACTIVATIONS
from initcheck.schemes.advice import LAYERS as LAYER_KINDS

GOOD, BAD = CONFIGS / "mlp.yaml", CONFIGS / "broken_zeros.yaml"
HOSTILE = "[red]<script>%0A\n::error\x1b[2J"


def process(*arguments, flags=()):
    return subprocess.run(
        [sys.executable, *flags, "-m", "initcheck", *map(str, arguments)], capture_output=True, text=True
    )


def test_an_error_wins_and_the_other_specs_are_still_checked(cli):
    result = cli("run", BAD, "missing.yaml", GOOD, "--format", "json")
    reports = [json.loads(line, parse_constant=pytest.fail) for line in result.stdout.splitlines()]
    assert [report["verdict"] for report in reports] == ["fail", "error", "pass"]
    assert result.exit_code == 2


def test_strict_fails_a_warning(cli, write):
    spec = write("m.yaml", LAYERS.replace("4}]", "4}, Softmax]") + "loss: cross_entropy")
    assert [cli("run", spec, *flag).exit_code for flag in ([], ["--strict"])] == [0, 1]


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_a_missing_gpu_is_an_error(cli):
    result = cli("run", GOOD, "--device", "cuda")
    assert result.exit_code == 2
    assert "not available" in result.stderr


def test_what_the_model_prints_never_reaches_stdout(write):
    write(
        "net.py",
        "import os\nfrom torch import nn\nprint('a')\ndef build():\n"
        "    os.write(1, b'b\\n')\n    return nn.Linear(4, 3)",
    )
    result = process("run", "net.py:build", "--input", 4, "--format", "json")
    assert json.loads(result.stdout)["verdict"] == "pass"
    assert {"a", "b"} <= set(result.stderr.splitlines())


@pytest.mark.skipif(sys.platform != "linux", reason="the cap is Linux's")
def test_running_out_of_memory_exits_2(write):
    write(
        "net.py",
        """
        import torch
        from initcheck import memory
        class Greedy(torch.nn.Linear):
            def forward(self, x):
                held = [torch.empty(memory.available() // 2, dtype=torch.uint8) for _ in range(3)]
        def build(): return Greedy(4, 3)
        """,
    )
    result = process("run", "net.py:build", "--input", 4)
    assert result.returncode == 2
    assert "out of memory" in result.stderr
    assert "--batch" in result.stderr


@pytest.mark.parametrize("arguments", [["--help"], ["suggest", "--activation", "tanh"], ["explain", "symmetry"]])
def test_quick_commands_import_no_torch(arguments):
    result = process(*arguments, flags=["-X", "importtime"])
    assert result.returncode == 0
    assert "torch" not in {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}


@pytest.mark.parametrize(
    ("activation", "scheme", "variance"),
    [
        ("Tanh", "xavier", 2 / 150), ("sigmoid", "xavier", 2 / 150),
        ("gelu", "xavier", 2 / 150), ("swish", "xavier", 2 / 150),
        ("ReLU", "he", 2 / 100), ("elu", "he", 2 / 100), ("PReLU", "he", 2 / 106.25), ("selu", "lecun", 1 / 100),
    ],
)  # fmt: skip
def test_suggest_numbers(cli, activation, scheme, variance):
    found = json.loads(
        cli("suggest", "--activation", activation, "--fan-in", 100, "--fan-out", 50, "--format", "json").stdout
    )
    assert (found["scheme"], found["std"]) == (scheme, pytest.approx(math.sqrt(variance)))
    layer = nn.Linear(100, 50)
    exec(found["pytorch"], {"nn": nn, "layer": layer})
    assert layer.weight.var().item() == pytest.approx(variance, rel=0.08)


@pytest.mark.parametrize(
    "flag", [*(("--activation", name) for name in ACTIVATIONS), *(("--layer", name) for name in LAYER_KINDS)]
)
def test_every_suggested_init_line_works_in_a_spec(cli, write, flag):
    line = json.loads(cli("suggest", *flag, "--format", "json").stdout)["init"]
    spec = (
        "model: {layers: [{Embedding: 8}, {LSTM: 8}, {TransformerEncoderLayer: [8, 2, 16]}]}\n"
        "input: {shape: [5], tokens: 9}\n"
    )
    assert line in cli("suggest", *flag).stdout
    assert initcheck.build(write("m.yaml", spec + line))


def test_explain(cli):
    assert "dead-relu" in cli("explain").stdout
    assert "How to fix it" in cli("explain", "dead-relu").stdout
    assert cli("explain", "dead-rleu").exit_code == 2


def test_colour_only_when_asked_and_the_verdict_last(cli):
    plain, coloured = cli("run", GOOD).stdout, cli("run", GOOD, "--color", "always").stdout
    assert "\x1b" not in plain
    assert "\x1b[1;32mPASS" in coloured
    assert plain.splitlines()[-1].startswith("PASS")


def test_large_models_are_folded(cli):
    folded, whole = (cli("run", CONFIGS / "transformer.yaml", *flag).stdout for flag in ([], ["--verbose"]))
    assert "of 52 layers shown" in folded
    assert "13.branch.3" in whole
    assert "kurtosis" in whole


def test_a_file_is_written_and_the_text_printed(cli):
    result = cli("run", BAD, GOOD, "missing.yaml", "--format", "junit", "-o", "out/report.xml")
    root = ElementTree.parse("out/report.xml").getroot()
    assert "FAIL  symmetry" in result.stdout
    assert [(suite.get("failures") != "0", suite.get("errors")) for suite in root] == [
        (True, "0"),
        (False, "0"),
        (False, "1"),
    ]


def test_no_output_replaces_an_input(cli, write):
    write("net.py", "from torch import nn\ndef build(): return nn.Linear(4, 3)")
    spec = write("m.yaml", text := "model: {factory: net.py:build}\ninput: {shape: [4]}")
    for arguments in (
        ["run", spec, "-o", spec],
        ["run", spec, "-o", "net.py"],
        ["fix", spec, "-o", "./m.yaml"],
        ["run", spec, "--write-spec", spec],
    ):
        assert cli(*arguments).exit_code == 2
    for arguments in (
        ["run", "net:build", "--input", 4, "-o", "net.py"],
        ["run", "-o", spec, GOOD],
        ["fix", GOOD, "-o", "net.py"],
    ):
        assert cli(*arguments).exit_code == 2
    assert Path(spec).read_text() == text
    assert "def build" in Path("net.py").read_text()


def test_the_printed_repair_command_works(cli, write):
    write(
        "net.py", "from torch import nn\ndef build(): return nn.Sequential(nn.Linear(4, 9), nn.ReLU(), nn.Linear(9, 3))"
    )
    text = cli("run", "net.py:build", "--input", 4, "--loss", "cross_entropy", "--set", "init=zeros").stdout
    _, *arguments = shlex.split(text.partition("repair:")[2].replace("\\\n", ""))
    assert "before           fail" in cli(*arguments).stdout
    assert cli("run", "fixed.yaml").exit_code == 0


def test_a_closed_pipe_changes_neither_the_exit_code_nor_the_file():
    command = [sys.executable, "-m", "initcheck", "run", GOOD, "-o", "report.json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as running:
        running.stdout.close()
    assert running.returncode == 0
    assert json.loads(Path("report.json").read_text())["verdict"] == "pass"


def test_annotations_point_at_the_line_that_made_the_layer(cli, write):
    write(
        "m.yaml",
        "model:\n  layers:\n    - Linear: 8\n    - ReLU\n    - Linear: 8\n    - ReLU\n"
        "    - Linear: 3\ninput: {shape: [8]}\ninit: {match: 2.weight, scheme: zeros}",
    )
    write(
        "net.py",
        "from torch import nn\ndef build():\n    a = nn.Linear(8, 8)\n"
        "    a.bias.data -= 9\n    return nn.Sequential(a, nn.ReLU(), nn.Linear(8, 3))",
    )
    assert cli("run", "m.yaml", "--format", "github").stdout.startswith("::error file=m.yaml,line=5,")
    assert cli("run", "net.py:build", "--input", 8, "--format", "github").stdout.startswith(
        "::error file=net.py,line=3,"
    )


def test_users_text_stays_text():
    model = Net(lambda m, x: m.body(x), body=mlp())
    model.add_module(HOSTILE, nn.Linear(2, 2))
    model.body.add_module(HOSTILE, nn.Softmax(-1))
    found = check(model, ignore=[{"rule": "squashed-logits", "reason": HOSTILE}])
    report = Report(HOSTILE, found.findings, found.skipped, None, found.structure)
    text, annotations = str(report), ci.github(report, strict=False)
    assert "[red]<script>%0A\\n::error\\x1b" in text
    assert not any(line.lstrip().startswith("::") for line in text.splitlines())
    assert len(annotations.splitlines()) == len(report.causes) == 1
    assert "%250A" in annotations
    assert "<script" not in report.to_html()
    assert "[red]<script>" in ElementTree.fromstring(ci.junit([report], strict=True))[0].get("name")


def test_html_is_one_offline_file(cli):
    cli("run", CONFIGS / "broken_exploding.yaml", "--steps", 2, "-o", "report.html")
    page = Path("report.html").read_text()
    assert page.index("FAIL") < page.index("weight-scale") < page.index("100x limit") < page.index("<table")
    assert "optimizer step" in page
    assert not any(sign in page for sign in ("<script", "<link", 'src="http', "url(http"))


def test_a_report_shows_itself_and_raises():
    report = check(mlp(scale=0))
    assert "<svg" in report._repr_html_()
    with pytest.raises(AssertionError, match="symmetry"):
        report.raise_on_failure()
    assert check(mlp()).raise_on_failure() is None


def test_seeds_expose_a_rare_fault(cli, write):
    write(
        "net.py",
        """
        import torch
        from torch import nn
        def build():
            model = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 3))
            model[0].bias.data -= 9 * (torch.initial_seed() == 7)
            return model
        """,
    )
    result = cli("run", "net.py:build", "--input", 8, "--seeds", 10)
    assert result.exit_code == 1
    assert "dead-relu: 1 of 10 (seed 7)" in result.stdout


@pytest.mark.skipif(find_spec("triton") is None, reason="needs an extension that reports leaks at exit")
def test_only_the_models_own_words_follow_the_report(write):
    code = """
        import atexit, sys, torch, triton
        atexit.register(print, "goodbye", file=sys.stderr)
        def build():
            return torch.nn.Linear(16, 4)
    """
    command = [sys.executable, "-m", "initcheck", "run", f"{write('net.py', code)}:build", "--input", "16"]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stderr.endswith("goodbye\n")


def test_fix_is_not_suggested_for_what_only_the_code_can_mend(cli, write):
    spec = write("linear.yaml", "{model: {layers: [{Linear: 64}, {Linear: 10}, Softmax]}, input: {shape: [8]}}")
    text = cli("run", spec, "--set", "loss=cross_entropy").stdout
    assert "explain squashed-logits" in text
    assert "repair:" not in text
