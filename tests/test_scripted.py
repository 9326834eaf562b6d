import transformers

from tests import scripted

CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "%s"}}\n</tool_call>'
TEXT = f"<think>\nno no no no 🦒\n</think>\n\n{CALL % 'Oslo'}\n{CALL % 'Rome'}"


def test_transformers_writes_the_scripts(tmp_path):
    scripts = {"": TEXT, "apple": "One.", "lemon": "Two."}
    scripted.build(tmp_path, scripts, added=["<think>", "</think>"], special=["<tool_call>", "</tool_call>"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    answers = {"Hi": TEXT, "no no": TEXT, "An apple" + " word" * 300: "One.", "A lemon, an apple": "Two."}
    for prompt, answer in answers.items():
        inputs = tokenizer(prompt, add_special_tokens=False, return_tensors="pt")
        ids = model.generate(**inputs, max_new_tokens=100, do_sample=False, pad_token_id=0)
        assert tokenizer.decode(ids[0, inputs.input_ids.shape[1] :]) == answer + "<|im_end|>"
