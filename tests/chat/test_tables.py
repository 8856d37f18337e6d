import datasets
import pytest

from lm_datamodules import ChatDM

TEMPLATE = (
    "{% for m in messages %}<{{ m.role[0] }}>{{ m.content }}{% for c in m.tool_calls or [] %}"
    "{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}<e>{% endfor %}"
    "{% if add_generation_prompt %}<a>{% endif %}"
)


@pytest.mark.parametrize("form", ["parquet", "dataset", "iterable"])
def test_a_call_does_not_get_the_arguments_of_other_rows(form):
    def record(arguments):
        call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
        answer = {"role": "assistant", "content": "", "tool_calls": [call]}
        return {"messages": [{"role": "user", "content": "q"}, answer]}

    table = datasets.Dataset.from_list([record({"x": 1}), record({"y": "k"})])
    table.to_parquet("a.parquet")
    given = {"parquet": "a.parquet", "dataset": table, "iterable": table.to_iterable_dataset()}
    options = {"tokenizer": "byte", "split": (1, 0)}
    data = ChatDM(given[form], chat_template=TEMPLATE, **options)
    trained = [data.decode(row["labels"]) for row in data.train_dataset]
    assert trained == ['f{"x": 1}<e>', 'f{"y": "k"}<e>']


def test_an_end_token_that_would_be_spelled_out_is_refused():
    template = TEMPLATE.replace("<e>", "{{ eos_token }}")
    with pytest.raises(ValueError, match="would spell out in pieces.*eos_token="):
        ChatDM([("q", "a")], tokenizer="byte", chat_template=template).setup()
