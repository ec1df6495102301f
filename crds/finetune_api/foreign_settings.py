"""The settings of TRL, Axolotl and LLaMA-Factory, and what takes their place in a job's spec.

This one table feeds the hint in an unknown field's error and the tables of the migration page. Run `make generate`
after editing it.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Setting:
    """One thing that other trainers let a user set, under all the names that they have for it."""

    ours: tuple[str, ...] = ()
    """The fields that take the setting's place, each as a path below `spec`, or as `path: value`."""
    note: str = ""
    """Sentences on how the meaning differs. They have to make sense both on the page and at the end of an error."""
    needless: bool = False
    """Whether the job takes care of the matter by itself. A setting with neither this nor `ours` has no equivalent."""

    # Each of these holds names separated by spaces. TRL's include those of transformers and PEFT.
    all_three: str = ""
    trl_and_axolotl: str = ""
    trl_and_llama_factory: str = ""
    trl: str = ""
    older_trl: str = ""
    axolotl: str = ""
    llama_factory: str = ""

    @property
    def names_by_trainer(self) -> dict[str, list[str]]:
        groups = {
            "All three": self.all_three,
            "TRL, Axolotl": self.trl_and_axolotl,
            "TRL, LLaMA-Factory": self.trl_and_llama_factory,
            "TRL": self.trl,
            "Older TRL": self.older_trl,
            "Axolotl": self.axolotl,
            "LLaMA-Factory": self.llama_factory,
        }
        return {trainer: names.split() for trainer, names in groups.items() if names}

    @property
    def names(self) -> list[str]:
        return [name for names in self.names_by_trainer.values() for name in names]


_BATCH = (
    Setting(
        ("training.batchSize",),
        "Gradient accumulation is automatic. Give the global batch size: "
        "rows per device x accumulation steps x devices.",
        all_three="gradient_accumulation_steps",
    ),
    Setting(
        ("training.batchSize",),
        "It is the global batch size: rows per device x accumulation steps x devices. "
        "To save memory, lower `strategy.microBatchTokens`, which leaves the batch as it is.",
        trl_and_llama_factory="per_device_train_batch_size",
        axolotl="micro_batch_size",
    ),
    Setting(
        ("training.batchSize",),
        "It counts a step's rows over all devices, where Axolotl's counts those of one.",
        axolotl="batch_size",
    ),
    Setting(
        ("strategy.microBatchTokens",),
        "Micro-batches are measured in tokens, and are sized to fit in memory if the field is absent.",
        all_three="auto_find_batch_size",
        trl_and_llama_factory="per_device_eval_batch_size",
        axolotl="eval_batch_size",
    ),
    Setting(("training.epochs",), trl_and_llama_factory="num_train_epochs", axolotl="num_epochs"),
    Setting(("training.maxSteps",), all_three="max_steps"),
    Setting(("training.seed",), all_three="seed", trl_and_llama_factory="data_seed"),
)

_OPTIMIZER = (
    Setting(("training.learningRate",), all_three="learning_rate"),
    Setting(
        ("training.schedule",),
        "It is `constant`, `linear` or `cosine`. Each follows the warmup, so `constant` is `constant_with_warmup`.",
        trl_and_llama_factory="lr_scheduler_type",
        axolotl="lr_scheduler",
    ),
    Setting(
        note="`linear` and `cosine` always decay towards zero.",
        all_three="lr_scheduler_kwargs",
        axolotl="cosine_min_lr_ratio",
    ),
    Setting(("training.warmupSteps",), all_three="warmup_steps"),
    Setting(
        ("training.warmupRatio",),
        older_trl="warmup_ratio",
        axolotl="warmup_ratio",
    ),
    Setting(("training.weightDecay",), all_three="weight_decay"),
    Setting(("training.maxGradNorm",), all_three="max_grad_norm"),
    Setting(("training.adam.beta1",), all_three="adam_beta1"),
    Setting(("training.adam.beta2",), all_three="adam_beta2"),
    Setting(("training.adam.epsilon",), all_three="adam_epsilon"),
    Setting(
        note="The optimizer is always AdamW with fp32 moments, and `training.adam` holds its constants. "
        "In place of a paged or 8-bit optimizer, shard it with `strategy.type` or move it with `strategy.offload`.",
        all_three="optim_args",
        trl_and_llama_factory="optim",
        axolotl="optimizer",
        llama_factory="use_galore use_apollo use_badam use_muon",
    ),
    Setting(
        note="All that trains has one learning rate.",
        axolotl="embedding_lr lr_groups loraplus_lr_ratio",
        llama_factory="loraplus_lr_ratio",
    ),
)

_MODEL = (
    Setting(
        ("model.name", "model.path"),
        "The first is for a Hub id, and the second for a folder.",
        trl_and_llama_factory="model_name_or_path",
        axolotl="base_model",
    ),
    Setting(("model.revision",), trl_and_llama_factory="model_revision", axolotl="revision_of_model"),
    Setting(("model.trustRemoteCode",), all_three="trust_remote_code"),
    Setting(
        ("workers.env",),
        "The workers read the variable HF_TOKEN. `finetune run` takes it from its own environment.",
        trl_and_llama_factory="hub_token",
        axolotl="hf_use_auth_token",
        llama_factory="hf_hub_token",
    ),
    Setting(
        ("model.chatTemplate",),
        "It takes Jinja text. A template's file, or another model's template, goes in `model.chatTemplateFrom`.",
        axolotl="chat_template_jinja",
    ),
    Setting(
        ("model.chatTemplateFrom",),
        "It takes `{builtin: chatml}`, another model's `name`, or the `path` of a .jinja file or a model. "
        "Jinja text goes in `model.chatTemplate`. Leave both out to use the tokenizer's template.",
        trl="chat_template_path",
        axolotl="chat_template",
        llama_factory="template",
    ),
    Setting(
        ("model.chatTemplateArgs",),
        "A row's own `chat_template_kwargs` column wins over it.",
        trl_and_axolotl="chat_template_kwargs",
        llama_factory="enable_thinking",
    ),
    Setting(
        note="The tokenizer is always the model's own. To change it, save the model with the new tokenizer, and "
        "name that folder in `model.path`.",
        trl_and_axolotl="eos_token pad_token",
        axolotl="special_tokens tokens tokenizer_config",
        llama_factory="add_tokens add_special_tokens resize_vocab",
    ),
)

_LORA = (
    Setting(
        ("lora",),
        "With that block, even an empty one, the job trains a LoRA adapter, and without it all weights. "
        "For QLoRA add `model.quantization: nf4`. An existing adapter goes in `model.adapter`.",
        trl="use_peft peft_config",
        axolotl="adapter",
        llama_factory="finetuning_type",
    ),
    Setting(("lora.rank",), trl_and_axolotl="lora_r", trl="r", llama_factory="lora_rank"),
    Setting(("lora.alpha",), all_three="lora_alpha"),
    Setting(("lora.dropout",), all_three="lora_dropout"),
    Setting(
        ("lora.targets",),
        "It is a list of layer names. The default, `[all-linear]`, is every projection, experts included.",
        trl_and_axolotl="lora_target_modules lora_target_parameters",
        trl="target_modules target_parameters",
        axolotl="lora_target_linear",
        llama_factory="lora_target",
    ),
    Setting(
        ("lora.alsoTrain",),
        trl_and_axolotl="lora_modules_to_save",
        trl="modules_to_save",
        llama_factory="additional_target",
    ),
    Setting(
        ("model.quantization: nf4",),
        "Together with `lora` that is QLoRA. NF4 is the only quantization.",
        trl_and_axolotl="load_in_4bit",
        trl="quantization_config bnb_4bit_quant_type",
        llama_factory="quantization_bit quantization_method quantization_type",
    ),
    Setting(
        note="The only quantization is `model.quantization: nf4`, without double quantization.",
        trl_and_axolotl="load_in_8bit",
        trl="use_bnb_nested_quant",
        axolotl="gptq bnb_config_kwargs",
        llama_factory="double_quantization",
    ),
    Setting(
        ("model.adapter",),
        "The job goes on training that adapter, with the adapter's own settings.",
        axolotl="lora_model_dir",
        llama_factory="adapter_name_or_path",
    ),
    Setting(
        note="A new adapter has one rank, and the scale alpha / rank. "
        "An adapter that PEFT made with this setting keeps it under `model.adapter`.",
        trl_and_llama_factory="use_rslora",
        trl="rank_pattern alpha_pattern layers_to_transform",
        axolotl="peft_use_rslora lora_rank_pattern lora_alpha_pattern peft_layers_to_transform",
    ),
    Setting(
        note="Adapters are plain LoRA, which starts from a zero update and trains no biases.",
        trl_and_llama_factory="use_dora",
        trl="init_lora_weights bias",
        axolotl="peft_use_dora peft_init_lora_weights",
        llama_factory="pissa_init",
    ),
    Setting(
        note="Without an adapter all weights train. Beside one, `lora.alsoTrain` trains chosen layers whole.",
        axolotl="unfrozen_parameters",
        llama_factory="freeze_trainable_layers freeze_trainable_modules",
    ),
)

_DATA = (
    Setting(
        ("data.train",),
        "It is a list of sources, each with a `path`: a file, a folder, a glob, an S3 URI or `hf://datasets/<id>`.",
        trl_and_axolotl="datasets data_files",
        trl="dataset_name train_dataset",
        axolotl="pretraining_dataset",
        llama_factory="dataset dataset_dir",
    ),
    Setting(("data.train[].subset",), trl_and_axolotl="name", trl="dataset_config"),
    Setting(("data.train[].split",), trl="dataset_train_split"),
    Setting(
        ("data.train[].format",),
        "The default, `auto`, tells the format from each row's columns. "
        "To train prompts and completions without a chat template, set `data.train[].raw: true`.",
        axolotl="type",
        llama_factory="formatting",
    ),
    Setting(
        ("data.train[].columns",),
        "It maps our column names to the file's, such as `{messages: dialogue}`. "
        "A dot reaches into a cell, as in `request.messages`.",
        trl="dataset_text_field",
        axolotl="field_messages field_instruction field_input field_output field_chosen field_rejected "
        "field_prompt field_system field_tools",
    ),
    Setting(
        ("data.train[].templates",),
        "It builds each of our columns from the file's with Jinja, such as `{prompt: 'Ticket: {{ text }}'}`.",
        trl="formatting_func",
        axolotl="no_input_format system_format prompt_format chosen_format rejected_format",
    ),
    Setting(
        ("data.train[].templates",),
        "`{system: Be brief.}` gives every row of that source a system prompt.",
        axolotl="default_system_message system_prompt",
        llama_factory="default_system",
    ),
    Setting(
        needless=True,
        note="A turn's `train`, `training`, `loss` or `weight` is always read, and so are `from` and `value`.",
        axolotl="message_field_training message_property_mappings",
    ),
    Setting(
        note="A turn is learnt whole or not at all. To learn only its end, put its start at the end of the prompt.",
        axolotl="message_field_training_detail",
    ),
    Setting(
        ("data.train[].repeat",),
        "It is a factor on that source's own rows, such as 2 or 0.25, and not a count or a share of the mixture.",
        trl="fraction",
        llama_factory="interleave_probs mix_strategy max_samples num_samples",
    ),
    Setting(
        ("data.shuffle",),
        "It is true by default, and shuffles all sources together for each epoch.",
        trl="shuffle_dataset",
        axolotl="shuffle_merged_datasets",
        llama_factory="disable_shuffling",
    ),
    Setting(
        ("data.maxLength",),
        "A longer row fails the job unless `data.overlong` is `skip` or `truncate`.",
        trl="max_length",
        older_trl="max_seq_length",
        axolotl="sequence_len",
        llama_factory="cutoff_len",
    ),
    Setting(
        ("data.overlong",),
        "It is `fail`, `skip` or `truncate`, which keeps a row's start.",
        trl="truncation_mode",
        axolotl="excess_length_strategy",
    ),
    Setting(
        needless=True,
        note="Data is tokenised once, into the run folder, before the first step. It is never streamed.",
        all_three="streaming dataloader_num_workers",
        trl_and_axolotl="dataset_num_proc",
        trl="dataset_streaming",
        axolotl="dataset_prepared_path",
        llama_factory="preprocessing_num_workers tokenized_path overwrite_cache",
    ),
)

_LOSS = (
    Setting(
        needless=True,
        note="Sequence packing is automatic wherever the model allows it. "
        "It never changes which rows are in a step, or lets them attend to each other.",
        trl_and_llama_factory="packing",
        trl="packing_strategy padding_free eval_packing",
        axolotl="sample_packing eval_sample_packing pad_to_sequence_len group_by_length",
        llama_factory="neat_packing",
    ),
    Setting(
        needless=True,
        note="A chat's loss mask always covers just the assistant's turns, and a prompt's just its completion.",
        trl="assistant_only_loss completion_only_loss",
        axolotl="roles_to_train train_on_eos",
    ),
    Setting(
        note="The loss mask always leaves prompts out. To train on every token, give rows of the format `text`.",
        axolotl="train_on_inputs",
        llama_factory="train_on_prompt",
    ),
    Setting(
        ("data.supervise: last",),
        "Only a conversation's last assistant turn then has a loss.",
        llama_factory="mask_history",
    ),
    Setting(
        note="The loss of sft is plain cross-entropy, with no noise, smoothing or router loss.",
        all_three="neftune_noise_alpha",
        trl_and_llama_factory="label_smoothing_factor",
        trl="router_aux_loss_coef",
        llama_factory="moe_aux_loss_coef",
    ),
)

_METHODS = (
    Setting(
        ("method",),
        "It is `sft`, `dpo`, `kto`, `grpo` or `distill`. Continued pretraining is `sft` on rows of the format `text`. "
        "A ZeRO stage goes in `strategy.deepspeed.stage`.",
        axolotl="rl",
        llama_factory="stage",
    ),
    Setting(
        ("dpo.beta", "kto.beta", "grpo.beta"), trl_and_axolotl="beta", axolotl="rl_beta", llama_factory="pref_beta"
    ),
    Setting(
        ("kto.desirableWeight",),
        trl="desirable_weight",
        axolotl="kto_desirable_weight",
        llama_factory="kto_chosen_weight",
    ),
    Setting(
        ("kto.undesirableWeight",),
        trl="undesirable_weight",
        axolotl="kto_undesirable_weight",
        llama_factory="kto_rejected_weight",
    ),
    Setting(("distill.teacher",), "It has a `name` or a `path`.", trl="teacher_model_name_or_path"),
    Setting(
        note="Each method has one loss: TRL's `nll` for sft, `sigmoid` for dpo, `kto` for kto and `dapo` for grpo.",
        trl_and_axolotl="loss_type",
        trl="label_smoothing",
        axolotl="dpo_loss_type dpo_label_smoothing",
        llama_factory="pref_loss pref_ftx dpo_label_smoothing",
    ),
    Setting(
        needless=True,
        note="The reference model is always the model at step 0, and dpo always precomputes its log-probabilities.",
        trl_and_axolotl="precompute_ref_log_probs sync_ref_model",
        trl_and_llama_factory="ref_model",
    ),
    Setting(needless=True, note="Dropout is always off, except for sft.", trl="disable_dropout"),
    Setting(("grpo",), "That block holds the settings of `method: grpo`.", axolotl="trl"),
    Setting(("grpo.generations", "distill.generations"), trl_and_axolotl="num_generations"),
    Setting(
        ("grpo.maxNewTokens", "distill.maxNewTokens"),
        "The default is 256, where TRL's is 512.",
        trl_and_axolotl="max_completion_length",
    ),
    Setting(("grpo.temperature", "distill.temperature"), trl_and_axolotl="temperature"),
    Setting(
        ("grpo.rewards",),
        "Each has a `name`, a `weight` and a function's `source` or `entrypoint`. TRL's functions work unchanged.",
        trl_and_axolotl="reward_funcs reward_weights",
    ),
    Setting(
        ("training.batchSize",),
        "For grpo it counts prompts and not completions, so divide by `grpo.generations`.",
        trl_and_axolotl="generation_batch_size",
    ),
    Setting(
        note="grpo makes one update from each batch of episodes, so it has none of PPO's clipping.",
        trl_and_axolotl="num_iterations epsilon epsilon_high importance_sampling_level",
        trl="steps_per_generation",
    ),
    Setting(
        note="Advantages are always scaled within their group, and a completion that is cut off trains like any other.",
        trl_and_axolotl="scale_rewards mask_truncated_completions",
    ),
    Setting(
        note="Training samples from the whole distribution at `grpo.temperature`.",
        trl_and_axolotl="top_p top_k min_p repetition_penalty",
    ),
    Setting(
        ("rollouts.engine: vllm",),
        "vLLM runs in `rollouts.replicas` pods of its own, and never on the trainer's devices.",
        trl_and_axolotl="use_vllm vllm_mode",
    ),
    Setting(("rollouts.tensorParallel",), trl="vllm_tensor_parallel_size"),
    Setting(
        ("grpo.maxImportanceRatio",),
        "It caps each token's ratio, as TRL's mode `token_truncate` does.",
        trl="vllm_importance_sampling_clip_max vllm_importance_sampling_mode",
    ),
    Setting(
        ("grpo.maxCalls",),
        "The loop over tools is your own function's, in `grpo.agent`.",
        trl="max_tool_calling_iterations",
    ),
    Setting(
        needless=True,
        note="Some completions are always written to `samples/` in the run folder.",
        trl_and_axolotl="log_completions",
    ),
)

_ENGINES = (
    Setting(
        ("strategy.precision",),
        "It is `bf16`, `fp16` or `fp32`, and the default picks bf16 on a GPU that has it. "
        "Weights that train always have an fp32 master copy, and `output.dtype` is the export's.",
        all_three="bf16 fp16",
        trl="dtype",
        older_trl="torch_dtype",
        llama_factory="pure_bf16",
    ),
    Setting(
        ("strategy.activationCheckpointing",),
        "It is `full`, `selective` or `none`, and the default turns it on only if memory is short.",
        all_three="gradient_checkpointing gradient_checkpointing_kwargs",
        trl_and_axolotl="activation_checkpointing",
        llama_factory="disable_gradient_checkpointing",
    ),
    Setting(
        ("strategy.type: fsdp",),
        "`strategy.fsdp.sharding` says what is sharded, and there is no wrap policy to set.",
        all_three="fsdp fsdp_config",
        axolotl="fsdp_version reshard_after_forward dp_shard_size dp_replicate_size",
    ),
    Setting(
        ("strategy.type: deepspeed",),
        "There is no JSON file: the ZeRO stage is `strategy.deepspeed.stage`, and offloading is `strategy.offload`.",
        all_three="deepspeed",
    ),
    Setting(("strategy.offload: all",), "It needs fsdp, or deepspeed at ZeRO stage 3.", axolotl="offload_params"),
    Setting(("strategy.parallelism.tensor",), "It needs `strategy.type: megatron`.", axolotl="tensor_parallel_size"),
    Setting(
        ("strategy.parallelism.context",),
        "It works under every engine, and `strategy.type: auto` turns to it if one sequence does not fit.",
        axolotl="context_parallel_size",
    ),
    Setting(("strategy.compile",), "Each layer is compiled, and checked at start-up.", all_three="torch_compile"),
    Setting(
        ("workers.nodes", "workers.processesPerNode"),
        "The job starts its own ranks, without a launcher.",
        axolotl="use_ray ray_num_workers",
        llama_factory="ray_num_workers",
    ),
    Setting(
        ("failurePolicy.hangTimeoutSeconds",),
        "A rank that is silent for that long has hung, and the job resumes from its last checkpoint.",
        all_three="ddp_timeout",
    ),
    Setting(
        needless=True,
        note="The worker picks the attention kernel, and computes the loss in chunks wherever the model allows it.",
        trl_and_axolotl="attn_implementation",
        trl="use_liger_kernel",
        axolotl="flash_attention sdp_attention chunked_cross_entropy",
        llama_factory="flash_attn enable_liger_kernel use_unsloth",
    ),
    Setting(
        all_three="tf32",
        trl_and_axolotl="activation_offloading",
        axolotl="fp8 plugins",
        llama_factory="fp8 rope_scaling",
    ),
)

_SAVING = (
    Setting(
        ("storage",),
        "The run folder is named after the job. `finetune run` puts it in `runs`, or in the folder after `--storage`.",
        all_three="output_dir",
    ),
    Setting(
        ("checkpoint.everySteps", "checkpoint.everySeconds"),
        "Checkpoints cannot be turned off or tied to epochs.",
        all_three="save_steps save_strategy",
        axolotl="saves_per_epoch",
    ),
    Setting(("checkpoint.keep",), all_three="save_total_limit"),
    Setting(
        ("output.snapshotEverySteps",),
        "A snapshot is a loadable model. A checkpoint always has the optimizer state too.",
        all_three="save_only_model",
    ),
    Setting(
        needless=True,
        note="A job always resumes from the newest checkpoint in its run folder. To start afresh, give it a new name.",
        all_three="resume_from_checkpoint",
        axolotl="auto_resume_from_checkpoints",
        llama_factory="overwrite_output_dir",
    ),
    Setting(
        ("output.merge: true",),
        "`finetune export --merge` does the same for any checkpoint.",
        axolotl="merge_lora",
        llama_factory="export_dir",
    ),
    Setting(
        ("output.dtype",),
        "It is `bf16`, `fp16` or `fp32`, and the default is the base model's.",
        llama_factory="infer_dtype",
    ),
    Setting(
        note="Upload `model/` from the run folder yourself. It has a model card.",
        all_three="hub_model_id",
        trl_and_llama_factory="push_to_hub",
    ),
)

_EVALUATION = (
    Setting(
        ("data.eval",),
        "It is a list of sources, like `data.train`.",
        trl_and_llama_factory="eval_dataset",
        trl="dataset_test_split",
        axolotl="test_datasets",
    ),
    Setting(
        ("data.evalFraction",),
        "It is a share between 0 and 1, and never a count.",
        trl="test_split_size",
        axolotl="val_set_size",
        llama_factory="val_size",
    ),
    Setting(
        ("evaluation.everySteps",),
        "A job with held-out rows always evaluates its last step.",
        all_three="eval_steps eval_strategy",
        older_trl="evaluation_strategy",
        axolotl="evals_per_epoch",
    ),
    Setting(
        ("evaluation.keepBest",),
        "The best checkpoint has the lowest evaluation loss. "
        "`model/` is always the last step, and `finetune export --best` writes the best.",
        all_three="load_best_model_at_end metric_for_best_model greater_is_better",
    ),
    Setting(
        note="A job runs all its steps, and `evaluation.keepBest` keeps the best checkpoint.",
        axolotl="early_stopping_patience",
        llama_factory="early_stopping_steps",
    ),
    Setting(
        needless=True,
        note="A job always trains, and evaluates if it has held-out rows.",
        trl_and_llama_factory="do_train do_eval",
    ),
    Setting(
        ("tracking",),
        "It takes `tensorboard`, `mlflow` and `wandb`, such as `{wandb: {}}`.",
        trl_and_llama_factory="report_to",
        axolotl="use_tensorboard use_mlflow use_wandb",
    ),
    Setting(("tracking.wandb.project",), axolotl="wandb_project"),
    Setting(("tracking.mlflow.uri",), axolotl="mlflow_tracking_uri"),
    Setting(("tracking.mlflow.experiment",), axolotl="mlflow_experiment_name"),
    Setting(
        ("workers.env",),
        "The client reads WANDB_ENTITY and WANDB_MODE. `finetune run` takes them from its own environment.",
        axolotl="wandb_entity wandb_mode",
    ),
    Setting(
        needless=True,
        note="A tracker's run is named after the job.",
        trl_and_llama_factory="run_name",
        axolotl="wandb_name mlflow_run_name",
    ),
    Setting(
        needless=True,
        note="Every step is logged to `metrics.jsonl`, and `finetune plot` draws it.",
        all_three="logging_steps",
        trl_and_llama_factory="logging_strategy",
        llama_factory="plot_loss",
    ),
)

SETTINGS_BY_TOPIC = {
    "Batch size, gradient accumulation and run length": _BATCH,
    "Optimizer and schedule": _OPTIMIZER,
    "Model and chat template": _MODEL,
    "LoRA and QLoRA": _LORA,
    "Data sets and formats": _DATA,
    "Sequence packing and the loss mask": _LOSS,
    "The methods": _METHODS,
    "Precision, FSDP and DeepSpeed": _ENGINES,
    "Saving and resuming": _SAVING,
    "Evaluation and reporting": _EVALUATION,
}
SETTINGS = tuple(setting for settings in SETTINGS_BY_TOPIC.values() for setting in settings)

# These foreign names are also everyday words, which a user may write without another trainer in mind.
EVERYDAY_WORDS = frozenset({"beta", "epsilon", "fraction", "name", "r", "template", "type"})


def spelling_key(name: str) -> str:
    """Returns what a name's snake_case, camelCase and kebab-case spellings have in common."""
    return name.replace("_", "").replace("-", "").lower()


_BY_KEY = {spelling_key(name): setting for setting in SETTINGS for name in setting.names}


def find_setting(name: str) -> Setting | None:
    return _BY_KEY.get(spelling_key(name))
