"""The choice of kernel path, `doctor --tune` and its cache, and the contest's rules."""

import json
import shutil

import pytest
import torch

from bench import contest
from bench.lib.contest_rules import Candidate, Comparison
from sglang_ddtree import paths
from sglang_ddtree.cli import doctor, main
from sglang_ddtree.doctor import crossovers
from sglang_ddtree.errors import CommandError
from sglang_ddtree.ops import device, tuning
from sglang_ddtree.ops.tuning import Tuning
from tests.support.setup import ON_GPU

VERSION_1 = (
    '{"format_version": 1, "wgmma_from_rows": 9, "partition_keys": 32, '
    '"queued_partition_keys": 256}'
)


def test_only_sm_90_takes_wgmma_and_a_switch_overrides_the_crossover():
    def takes(arch, rows, path=tuning.AUTO):
        return device.Gpu(arch, 1, Tuning(wgmma_from_rows=33), path).takes_wgmma(rows)

    assert [takes(90, 32), takes(90, 33), takes(120, 4000)] == [False, True, False]
    assert [takes(90, 4000, tuning.MMA), takes(90, 1, tuning.WGMMA)] == [False, True]


@pytest.mark.parametrize(("arch", "path"), [(120, "wgmma"), (90, "fast")])
def test_a_path_that_the_card_lacks_is_named(arch, path, monkeypatch):
    monkeypatch.setenv(tuning.PATH_VARIABLE, path)
    with pytest.raises(ValueError, match=f"KERNEL_PATH is '{path}', but sm_{arch} takes auto, mma"):
        tuning.forced_path(arch)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_cache_is_read_and_written_whole(encoding, tmp_path):
    file = tmp_path / "new" / "tuning.json"
    assert tuning.read(file) == Tuning()
    tuning.write(file, tuned := Tuning(9, 32, 256, 96, 768))
    prefill = {"absorbed_tokens": 96, "sharded_absorbed_tokens": 768}
    assert json.loads(file.read_text()) == json.loads(VERSION_1) | prefill
    assert tuning.read(file) == tuned
    file.write_text(VERSION_1, encoding=encoding)
    assert tuning.read(file) == Tuning(9, 32, 256)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (VERSION_1[:40], "line 1"),
        ("[]", "format_version 1"),
        ('{"format_version": 2}', "format_version 1"),
        ('{"format_version": 1, "min_keys": 3}', "'min_keys' is not one of"),
        ('{"format_version": 1, "partition_keys": 0}', "from 1 to"),
        ('{"format_version": 1, "partition_keys": "64"}', "not '64'"),
    ],
)
def test_a_bad_cache_is_named_with_its_remedy(content, cause, tmp_path):
    (file := tmp_path / "tuning.json").write_text(content)
    with pytest.raises(ValueError, match=f"{file}.*{cause}.*doctor --tune"):
        tuning.read(file)


def test_a_default_is_left_only_for_a_clear_gain():
    assert crossovers.choose({32: [9.9, 100], 64: [10, 100]}, default=64) == 64
    assert crossovers.choose({16: [8, 130], 32: [9, 100], 64: [10, 100]}, default=64) == 32


def test_a_prefills_crossover_ends_at_the_first_loss():
    assert crossovers.last_win({32: [1, 2], 64: [2, 2], 128: [3, 2], 256: [3, 4]}) == 64
    assert crossovers.last_win({32: [3, 2]}) == 1


def test_tuning_replaces_a_bad_cache_or_says_that_it_needs_a_gpu(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(doctor, "_CHECKS", (doctor._TUNE,))
    monkeypatch.setattr(tuning, "file_for", lambda *card: tmp_path / "tuning.json")
    monkeypatch.setattr(device, "_GPUS", {})
    (tmp_path / "tuning.json").write_text("{")
    assert main(["doctor", "--tune", "--json"]) == (0 if ON_GPU else 1)
    (finding,) = json.loads(capsys.readouterr().out)["findings"]
    if not ON_GPU:
        assert "torch sees no GPU" in finding["summary"]
        return
    tuned = device.gpu(torch.device("cuda", 0)).tuning
    assert f"partition_keys {tuned.partition_keys}," in finding["summary"]
    assert tuned == tuning.read(tmp_path / "tuning.json")
    assert (tmp_path / "tuning.unreadable").read_text() == "{"


@pytest.mark.parametrize(
    ("candidate", "twin", "refusal"),
    [
        ([[9, 9, 9], [95, 95, 95]], 100, None),
        ([[11, 11, 11], [100, 100, 100]], 100, "it is slower"),
        ([[10, 10, 10], [99.5, 99.5, 99.5]], 100, "within the noise"),
        ([[8, 10.5, 9], [85, 105, 95]], 100, "within the noise"),
        ([[9.7, 9.7, 9.7], [97, 97, 97]], 90, "within the noise"),
        ([[8, 8, 8], [110, 110, 110]], 100, "one row falls to 0.91x"),
    ],
)
def test_only_a_clear_gain_earns_promotion(candidate, twin, refusal):
    best = [[10, 10, 10], [100, 100, 100]]
    found = Comparison.of(best, candidate).refusal(Comparison.of(best, [best[0], [twin] * 3]))
    assert found is None if refusal is None else refusal in found


def _candidate(folder, aims=("mma-short",)):
    shutil.copytree(paths.KERNELS, folder)
    (folder / "candidate.json").write_text(json.dumps({"aims": aims, "prediction": "2% faster"}))
    return Candidate.read(folder)


def test_the_fastest_winner_alone_is_promoted(tmp_path):
    candidates = [_candidate(tmp_path / name) for name in "abc"]
    for candidate in candidates:
        (candidate.folder / "ptx.cuh").write_text(candidate.folder.name)
    verdicts = [("a", 1.05, None), ("b", 1.1, None), ("c", 1.3, "one row falls")]
    records = [dict(zip(("name", "speed", "refusal"), one, strict=True)) for one in verdicts]
    with pytest.raises(CommandError, match="No candidate earned"):
        contest.promote(records[2:], candidates[2:], tmp_path / "kernels")
    contest.promote(records, candidates, tmp_path / "kernels")
    assert (tmp_path / "kernels" / "ptx.cuh").read_text() == "b"
    assert not (tmp_path / "kernels" / "candidate.json").exists()
    with pytest.raises(CommandError, match="no known aim"):
        _candidate(tmp_path / "d", aims=["speed"])


@pytest.mark.gpu
def test_the_contest_refuses_candidates_that_are_wrong_or_spill(tmp_path):
    changes = {
        "wrong": ("split/softmax.cuh", "keys_from(0) & ~seen", "0"),
        "spills": ("verify/mma/attend.cuh", "(kAttendThreads, 1)", "(kAttendThreads, 2)"),
    }
    for name, (file, before, after) in changes.items():
        source = _candidate(tmp_path / name).folder / file
        source.write_text(source.read_text().replace(before, after))
    folders = [str(tmp_path / name) for name in changes]
    contest.main([*folders, "--out", str(tmp_path), "--no-profile"])
    wrong, spills = map(json.loads, (tmp_path / "candidates.jsonl").read_text().splitlines())
    assert "it is wrong" in wrong["refusal"] and "it spills" in spills["refusal"]
