import torch

from visionkit import build


def test_muon_orthogonalizes_hidden_updates_and_uses_adam_elsewhere():
    torch.manual_seed(0)
    model = build("model", "compact_convnet", num_classes=4, image_size=12, first_width=24)
    optimizer = build("optimizer", "muon", params=model.named_parameters(), weight_decay=0.0)
    input_weight = model.backbone.stage1[0].weight
    hidden_weight = model.backbone.stage2[0].weight
    output_weight = model.head[-1].weight
    initial_hidden_weight = hidden_weight.detach().clone()
    logits = model.train()(torch.rand(32, 3, 12, 12))
    torch.nn.functional.cross_entropy(logits, torch.arange(32) % 4).backward()
    optimizer.step()

    def compute_singular_value_ratio(tensor):
        singular_values = torch.linalg.svdvals(tensor.flatten(1))
        return singular_values[0] / singular_values.median()

    assert len(input_weight) == 24
    update = hidden_weight.detach() - initial_hidden_weight
    assert compute_singular_value_ratio(update) < 2 < compute_singular_value_ratio(hidden_weight.grad)
    weights = (input_weight, hidden_weight, output_weight)
    assert [optimizer.state[weight]["use_muon"] for weight in weights] == [False, True, False]
