from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from lit_llm.inference.chat import Prompter


def test_bare_text_gets_one_bos_no_eos_and_leaves_a_last_space_to_the_answer():
    vocabulary = {token: number for number, token in enumerate(["<s>", "</s>", "Ġ", "a", "Ġa", ":"])}
    core = Tokenizer(models.BPE(vocabulary, [("Ġ", "a")]))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 1)])
    prompter = Prompter(PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>"), None)

    for text in ("a:", "<s>a:", "a: "):
        assert prompter.ids([{"role": "user", "content": text}]) == [0, 3, 5]
