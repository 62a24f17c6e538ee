tokenizer: ${oc.select:model.name,characters}  # [str or null] characters, words, bytes, or a hub name or folder; by default the model's own
max_length: 256  # [at least 3] tokens kept of a text, with its begin and end marks
max_vocabulary: 10000  # [at least 5] of characters or words, with the four special tokens; rarer ones become unknown
