"""The worker's side of the commands that read data, models or run folders, such as `finetune check`."""
