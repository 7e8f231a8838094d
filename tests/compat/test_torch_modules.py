from torch import nn

from lit_llm.compat.torch_modules import forward_hooks, forward_pre_hooks, without_child


def test_a_forward_hook_is_listed_while_it_is_registered():
    module = nn.Identity()

    with module.register_forward_hook(print):
        assert list(forward_hooks(module).values()) == [print]
    assert not forward_hooks(module)


def test_a_forward_pre_hook_is_listed_while_it_is_registered():
    module = nn.Identity()

    with module.register_forward_pre_hook(print):
        assert list(forward_pre_hooks(module).values()) == [print]
    assert not forward_pre_hooks(module)


def test_a_copy_without_a_child_shares_the_others_and_leaves_the_original_whole():
    module = nn.ModuleDict({"kept": nn.Linear(1, 1), "dropped": nn.Linear(1, 1)})

    copy = without_child(module, "dropped")

    assert dict(copy.named_children()) == {"kept": module.kept}
    assert list(module) == ["kept", "dropped"]
