"""What the Triton kernel of the log-probs is held to, in the interpreter and on a GPU."""

import torch

MAPS = [(1.0, None), (0.3, None), (2.5, 4.0)]  # scales and soft caps


def assert_scores_as_log_softmax(vocabulary, scale, cap, dtype, device):
    from lit_llm.model.kernels.triton_log_probs import log_probs_in_place

    torch.manual_seed(0)
    output = (3 * torch.randn(6, vocabulary, device=device)).to(dtype)
    output[0, [3, -1]] = 15  # of two likeliest tokens, the first counts
    exact = output.double().requires_grad_()
    logits = scale * exact if cap is None else cap * torch.tanh(scale * exact / cap)
    targets = torch.tensor([3, 0, vocabulary - 1, 7, *logits[4:].argmax(-1).tolist()], device=device)
    expected = logits.log_softmax(-1).gather(1, targets[:, None])[:, 0]
    expected.sum().backward()

    unchanged, _ = log_probs_in_place(output, targets, scale, cap, with_gradient=False)
    assert output.equal(exact.to(dtype))
    log_probs, correct = log_probs_in_place(output, targets, scale, cap, with_gradient=True)

    torch.testing.assert_close(log_probs, expected.float())
    assert log_probs.equal(unchanged)
    assert correct.equal(logits.argmax(-1) == targets)
    torch.testing.assert_close(output, exact.grad.to(dtype))
