prompt: null  # [any] in place of text: the column of prompts, or a list to join
response: null  # [any] with prompt: the column of responses, or a list to join; the loss is on these only
messages: null  # [str] in place of text: the column of chat messages; the loss is on the assistant's only
chat_template: true  # whether prompts and messages go through the tokenizer's chat template, if it has one
seq2seq: null  # [bool] whether a prompt and its response are two sequences, for an encoder and a decoder; null: with model=hf_seq2seq
