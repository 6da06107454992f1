"""Log-probabilities of the same rows from Lathe and from transformers."""

import tempfile
from pathlib import Path

import torch
from program import lathe, rows_of, write_rows
from tiny_models import VOCABULARY

F32_TOLERANCE = 1e-3


def random_rows(lengths=(2, 17, 70, 300), vocabulary=VOCABULARY):
    generator = torch.Generator().manual_seed(1)
    return [torch.randint(vocabulary, (length,), generator=generator).tolist() for length in lengths]


def run_on_ids(command, rows, **flags):
    with tempfile.TemporaryDirectory() as folder:
        file = write_rows(Path(folder) / "rows.jsonl", [{"ids": ids} for ids in rows])
        return rows_of(lathe(command, input=file, **flags).stdout)


def lathe_log_probs(rows, **flags):
    scored = run_on_ids("score", rows, **flags)
    assert [row["ids"] for row in scored] == rows
    return torch.tensor([value for row in scored for value in row["logprobs"]])


def next_token_log_probs(model, ids):
    ids = torch.tensor(ids)
    logits = model(input_ids=ids[None, :-1], use_cache=False).logits[0]
    return logits.float().log_softmax(-1).gather(1, ids[1:, None])[:, 0]


@torch.no_grad()
def reference_log_probs(model, rows):
    return torch.cat([next_token_log_probs(model, ids) for ids in rows])


def assert_close(ours, theirs, tolerance=F32_TOLERANCE):
    torch.testing.assert_close(torch.as_tensor(ours), torch.as_tensor(theirs), atol=tolerance, rtol=0)


def assert_scores_like(reference, rows=None, **flags):
    rows = rows or random_rows()
    assert_close(lathe_log_probs(rows, **flags), reference_log_probs(reference, rows))
