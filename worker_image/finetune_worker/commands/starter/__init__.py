"""`finetune init`: proposes a first job for some data, without torch or a tokenizer.

`sampling` reads the first rows with all their columns, and `roles` guesses which are the prompt and the answer.
`survey` reads the rows as the job will, `model_traits` looks at the model, and `proposal` chooses the settings.
"""
