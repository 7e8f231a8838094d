import torch

from lit_llm.compat.tensor_subclass import is_to_copy, make_wrapper, map_instances


class ReportsOperator(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        args[0].operator = operator
        return torch.zeros(args[0].shape)


def wrapper():
    return make_wrapper(ReportsOperator, torch.empty(2, 3, dtype=torch.float16, device="meta").T, torch.device("cpu"))


def test_a_wrapper_has_the_layout_of_its_template_on_the_given_device():
    tensor = wrapper()

    assert type(tensor) is ReportsOperator
    assert (tensor.shape, tensor.stride(), tensor.dtype, tensor.device.type) == ((3, 2), (1, 3), torch.float16, "cpu")


def test_a_result_is_not_turned_into_the_subclass():
    # torch switches `__torch_function__` off for a class that defines `__torch_dispatch__`.
    assert type(wrapper() + 1) is torch.Tensor


def test_only_a_cast_dispatches_to_the_copy_operator():
    tensor = wrapper()

    tensor.to(torch.float32)
    assert is_to_copy(tensor.operator)
    tensor.clone()
    assert not is_to_copy(tensor.operator)


def test_only_instances_are_mapped_however_deep_they_are():
    plain = torch.ones(1)

    mapped = map_instances(ReportsOperator, lambda _: "mapped", ([wrapper(), plain], {"bias": wrapper()}))

    assert mapped == (["mapped", plain], {"bias": "mapped"})
