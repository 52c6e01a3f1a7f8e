"""When padding is a cause, and the code that cuts it."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.data import DataLoader

from nbgpu._explain import explain
from nbgpu._record.lines.stages import ITEM, MODEL
from nbgpu._record.padding import PaddedBatch, Padding, Trimming, with_batch
from nbgpu._record.steps import StepNote
from nbgpu._user_code.padding import PaddingCode, read_padding_code
from nbgpu._user_code.step import StepCode
from tests.explain.recordings import recording, site, t4
from tests.watch.test_padding import LABELS, REAL, ids, tokenized

MASKS = PaddingCode("cell 2", 7, 'tokenizer(text, padding="max_length")', masks_it=True)
STEP = site(MODEL, 80, source="loss.backward()"), site(MODEL, 20, call="torch.optim.Adam.step")


def padded(longest=64, mean=32, **changes):
    trimming = Trimming("", "'mask'", ["'ids'", "'mask'"], [], is_tuple=False)
    usual = {"is_masked": True, "trimming": trimming, "code": MASKS}
    return Padding([PaddedBatch(64, 256, longest, mean)] * 4, **usual | changes)


def finding(padding, *sites, loader=(), **changes):
    run = recording(*sites or STEP, loader={"padding": padding} | dict(loader), **changes)
    return next((each for each in explain(run) if each.cause == "padding"), None)


def test_trimming_saves_its_part_of_the_passes_and_none_of_the_optimizer():
    found = finding(padded())
    assert found.share == pytest.approx(0.75 * 0.8, abs=0.02)
    assert found.speedup == pytest.approx(1 / (1 - found.share))
    assert found.message.startswith("88% of each batch is padding")
    assert (found.file, found.line) == ("cell 2", 7)
    assert found.fix.endswith("\ntrain_dl = without_padding(train_dl)")
    assert "nbgpu" not in found.fix


def test_a_tuned_step_that_trims_computes_on_no_padding():
    assert finding(padded(), step=StepNote(tuned=["fused"]))
    assert finding(padded(), step=StepNote(tuned=["trim_padding"])) is None


def test_a_full_gpu_gets_a_guess_and_an_underfilled_one_no_finding():
    found = finding(padded(), gpus=[t4(0.97)])
    assert (found.speedup, found.advice[:7]) == (None, "Perhaps")
    assert finding(padded(), gpus=[t4(0.5)]) is None


def test_workers_that_only_just_keep_up_leave_nothing_to_gain():
    workers = site(ITEM, 190, in_worker=True)
    assert finding(padded(), *STEP, workers, loader={"workers": 2}) is None


def test_mixed_lengths_are_grouped_which_changes_the_order():
    found = finding(padded(longest=256, mean=100))
    assert (found.fix, found.speedup) == (None, None)
    assert "changes the order" in found.advice
    assert finding(padded(longest=256, mean=200)) is None


def test_batches_that_are_grouped_already_start_with_an_uneven_one():
    padding = padded(longest=256, mean=240)
    padding.batches[0] = PaddedBatch(64, 2000, 2000, 300)
    assert finding(padding) is None


def test_tuning_is_offered_where_the_collate_fn_cannot_be_wrapped():
    step = StepNote(StepCode(is_tunable=True, loss_fn=None))
    call = "nbgpu.tune_step(model, train_dl, optimizer=optimizer)"
    assert call in finding(padded(), loader={"persistent": True}, step=step).advice
    assert call not in finding(padded(), step=step).advice
    assert call not in finding(padded(trimming=None), step=step).advice


def test_a_model_that_skips_the_padding_is_left_alone():
    assert finding(padded(is_masked=False, has_lengths=True)) is None
    assert finding(padded(code=PaddingCode(skips_it=True))) is None


@pytest.mark.parametrize(
    ("padding", "loader"),
    [
        (padded(trimming=None), {}),
        (padded(code=PaddingCode()), {}),
        (padded(), {"binding": None}),
        (padded(), {"persistent": True}),
        (padded(), {"own_iter": True}),
        (padded(), {"fixes": ["preload"]}),
    ],
)
def test_where_code_would_be_unsafe_or_idle_there_is_advice(padding, loader):
    found = finding(padding, loader=loader)
    assert (found.fix, found.speedup) == (None, None)
    assert found.advice.startswith("Pad each batch only to its longest")


def cut(batch, later=None):
    """What the fix for one batch makes of it, or of a later one."""
    padding = padded(trimming=with_batch(None, batch).trimming)
    names = {"train_dl": DataLoader([0], collate_fn=lambda _: later or batch)}
    exec(finding(padding).fix, names)
    return next(iter(names["train_dl"]))


def test_the_fix_cuts_each_kind_of_batch():
    assert cut(tokenized(labels=LABELS))["input_ids"].equal(ids()[:, :20])
    assert cut([tokenized(), LABELS])[0]["attention_mask"].equal(REAL[:, :20].long())
    shapes = [part.shape for part in cut((ids(), REAL.float(), LABELS))]
    assert shapes == [(4, 20), (4, 20), (4,)]


def test_the_fix_spares_a_later_target_that_is_longer_than_its_input():
    longer = ids(-100, (torch.arange(64) < 30).expand(4, -1))
    assert cut(tokenized(labels=ids(-100)), tokenized(labels=longer))["labels"].shape == (4, 30)


def read(tmp_path, body):
    """What is read of a script with this body, on a thread whose stack has no other file."""
    script = tmp_path / "train.py"
    script.write_text(f"def step():\n    {body}\nfound = read()\n")
    names = {"read": read_padding_code}
    with ThreadPoolExecutor(1) as pool:
        pool.submit(exec, compile(script.read_text(), script, "exec"), names).result()
    return names["found"]


@pytest.mark.parametrize(
    ("body", "masks_it"),
    [
        ("model(**batch).logits.view(-1, 2).max(1)", True),
        ("self.bert(ids, attention_mask=mask).last_hidden_state[:, 0]", True),
        ("(bert(ids, mask)[0] * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)", True),
        ("TensorDataset(ids, torch.tensor(mask)); model(ids)", False),
        ("bert(ids, mask).last_hidden_state.mean(dim=1)", False),
        ("torch.max(bert(ids, mask).last_hidden_state, 1)", False),
        ("bert(ids, mask)[0][:, -1]", False),
        ("head(bert(ids, mask)[0].view(len(ids), -1))", False),
        ("nn.LSTM(768, 64)(bert(ids, mask)[0])", False),
    ],
)
def test_a_model_that_may_read_the_padding_is_told_by_its_source(tmp_path, body, masks_it):
    assert read(tmp_path, body).masks_it == masks_it


def test_the_line_that_pads(tmp_path):
    found = read(tmp_path, "tokenizer(text, padding='max_length')")
    assert (found.file, found.line, found.skips_it) == (str(tmp_path / "train.py"), 2, False)


def test_a_loop_that_trims_for_itself(tmp_path):
    assert read(tmp_path, 'n = int(inputs["attention_mask"].sum(axis=1).max())').skips_it
