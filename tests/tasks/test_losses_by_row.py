import pytest
import torch

from hptune.models.criterion import Criterion

CLASSES = torch.tensor([[0, 2], [1, -100], [-100, -100], [2, 2]])


@pytest.mark.parametrize(
    ("name", "arguments", "shape", "targets"),
    [
        ("CrossEntropyLoss", {"weight": [1, 2, 5], "label_smoothing": 0.1}, (4, 3), CLASSES[:, 0]),
        ("CrossEntropyLoss", {"weight": [1, 2, 5]}, (4, 3), torch.eye(4)[:, 1:].softmax(1)),
        ("NLLLoss", {}, (4, 3, 2), CLASSES),
        ("BCEWithLogitsLoss", {"pos_weight": [2, 3]}, (4, 2), CLASSES > 0),
        ("MSELoss", {}, (4, 1), torch.arange(4.0)),
    ],
)
def test_the_losses_of_any_rows_add_up_to_torchs_loss_on_them(name, arguments, shape, targets, tmp_path):
    criterion = Criterion(name, arguments, tmp_path)
    outputs = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    table = criterion.by_row(outputs, targets)
    for rows in ([0, 1, 2, 3], [1, 2], [3]):
        total, weight = table[rows].sum(0)
        assert total / weight == pytest.approx(criterion(outputs[rows], targets[rows]).item(), rel=1e-5)
