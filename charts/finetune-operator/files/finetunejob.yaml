# Generated from crds/finetune_api by `make generate`. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: finetunejobs.finetune.dev
  annotations:
    helm.sh/resource-policy: keep
spec:
  group: finetune.dev
  scope: Namespaced
  names:
    kind: FineTuneJob
    plural: finetunejobs
    singular: finetunejob
    shortNames:
    - ftj
    categories:
    - all
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - name: Phase
      type: string
      jsonPath: .status.phase
    - name: Reason
      type: string
      jsonPath: .status.reason
    - name: Step
      type: string
      jsonPath: .status.summary.step
    - name: Loss
      type: string
      jsonPath: .status.summary.loss
    - name: Remaining
      type: string
      jsonPath: .status.summary.remaining
    - name: Strategy
      type: string
      jsonPath: .status.strategy
    - name: Nodes
      type: integer
      jsonPath: .spec.workers.nodes
    - name: Preemptions
      type: integer
      jsonPath: .status.preemptions
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    schema:
      openAPIV3Schema:
        description: Fine-tunes a language model on one or more nodes, and resumes it after any interruption.
        properties:
          apiVersion:
            type: string
            description: The version of this resource's schema.
          kind:
            type: string
            description: The kind of this resource.
          metadata:
            type: object
            properties:
              name:
                type: string
                maxLength: 40
          spec:
            properties:
              model:
                properties:
                  name:
                    maxLength: 253
                    minLength: 1
                    type: string
                    description: The model's id on the Hugging Face Hub, such as HuggingFaceTB/SmolLM2-135M-Instruct. A gated or private model needs HF_TOKEN in `workers.env`.
                  revision:
                    default: main
                    description: The branch, tag or commit of the model on the Hub. It is resolved to a commit once, and the run keeps that commit.
                    maxLength: 253
                    minLength: 1
                    type: string
                  path:
                    maxLength: 4096
                    minLength: 1
                    type: string
                    description: A folder that holds a transformers model and its tokenizer, given as an s3:// URI or relative to the storage root.
                  fromJob:
                    maxLength: 40
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                    type: string
                    description: 'The name of another job in this namespace, which may use another claim. This job waits for that one, and then starts from its merged/ folder, or from its model/ folder if it had no LoRA. A parent with LoRA needs `output.merge: true`.'
                  adapter:
                    properties:
                      name:
                        maxLength: 253
                        minLength: 1
                        type: string
                        description: The adapter's id on the Hugging Face Hub.
                      revision:
                        default: main
                        description: The branch, tag or commit of the adapter on the Hub. It is resolved to a commit once, and the run keeps that commit.
                        maxLength: 253
                        minLength: 1
                        type: string
                      path:
                        maxLength: 4096
                        minLength: 1
                        type: string
                        description: The adapter's folder as PEFT saves it, given as an s3:// URI or relative to the storage root.
                    type: object
                    x-kubernetes-validations:
                    - message: set exactly one of name and path
                      rule: has(self.name) != has(self.path)
                    description: An existing PEFT LoRA adapter of the model, which the job goes on training. The adapter brings its own rank, alpha and targets, so it takes the place of `lora`.
                  chatTemplate:
                    maxLength: 131072
                    minLength: 1
                    type: string
                    description: A chat template, as Jinja text, that replaces the tokenizer's own. The exported tokenizer has it too.
                  chatTemplateFrom:
                    properties:
                      builtin:
                        type: string
                        description: A template that comes with finetune-operator. `chatml` renders tools, tool calls and reasoning.
                        enum:
                        - chatml
                      name:
                        maxLength: 253
                        minLength: 1
                        type: string
                        description: The id of a model on the Hugging Face Hub, whose chat template is taken.
                      path:
                        maxLength: 4096
                        minLength: 1
                        type: string
                        description: A .jinja file or a model's folder, given as an s3:// URI or relative to the storage root.
                    type: object
                    x-kubernetes-validations:
                    - message: set exactly one of builtin, name and path
                      rule: '[has(self.builtin), has(self.name), has(self.path)].exists_one(present, present)'
                    description: Where to take a chat template from that replaces the tokenizer's own. The exported tokenizer has it too.
                  chatTemplateArgs:
                    default: {}
                    description: 'Variables that are passed to the chat template, such as {enable_thinking: false}.'
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  quantization:
                    default: none
                    description: "The quantization of the frozen base model. `nf4` is QLoRA: it holds the frozen projections in bitsandbytes' four-bit NF4. It needs `lora` or `model.adapter`, and runs under ddp or fsdp."
                    enum:
                    - none
                    - nf4
                    type: string
                  trustRemoteCode:
                    default: false
                    description: Whether the workers run the Python code that comes with the model, with their own rights and credentials.
                    type: boolean
                  audioEncoder:
                    properties:
                      name:
                        maxLength: 253
                        minLength: 1
                        type: string
                        description: The id of a Whisper model on the Hugging Face Hub, such as openai/whisper-tiny.
                      revision:
                        default: main
                        description: The branch, tag or commit of that model on the Hub. It is resolved to a commit once, and the run keeps that commit.
                        maxLength: 253
                        minLength: 1
                        type: string
                      path:
                        maxLength: 4096
                        minLength: 1
                        type: string
                        description: A folder that holds a Whisper model, given as an s3:// URI or relative to the storage root.
                    type: object
                    x-kubernetes-validations:
                    - message: set exactly one of name and path
                      rule: has(self.name) != has(self.path)
                    description: A Whisper model, whose encoder is joined to the language model by a new projector, so that it learns to take sound. The job's model/ is then a whole model, also with `lora`.
                  freeze:
                    items:
                      enum:
                      - encoder
                      - projector
                      - language
                      type: string
                    maxItems: 3
                    type: array
                    description: The parts that neither train nor get an adapter, in a job with pictures or sound. If absent, it is [encoder], or [encoder, language] with `model.audioEncoder`, beside which `lora` always adapts the language model.
                type: object
                x-kubernetes-validations:
                - message: freeze names all three parts, which leaves nothing to train
                  rule: "!has(self.freeze) || !['encoder', 'projector', 'language'].all(part, part in self.freeze)"
                - message: set exactly one of name, path and fromJob
                  rule: '[has(self.name), has(self.path), has(self.fromJob)].exists_one(present, present)'
                - message: set chatTemplate or chatTemplateFrom, not both
                  rule: '!has(self.chatTemplate) || !has(self.chatTemplateFrom)'
                description: The base model that training starts from.
              data:
                properties:
                  train:
                    description: The sources of the training rows. They form one data set, in this order.
                    items:
                      description: 'One source of rows: files, or a data set on the Hugging Face Hub.'
                      properties:
                        path:
                          description: Where the source's rows are. This is a file, a folder or a glob, given as an s3:// URI or relative to the storage root, or a data set on the Hugging Face Hub, given as hf://datasets/<id>.
                          maxLength: 4096
                          minLength: 1
                          type: string
                        subset:
                          maxLength: 253
                          minLength: 1
                          type: string
                          description: The subset (configuration) of a Hub data set. If absent, the data set's default subset is read.
                        split:
                          maxLength: 253
                          minLength: 1
                          type: string
                          description: The split of a Hub data set. If absent, the split `train` is read.
                        revision:
                          maxLength: 253
                          minLength: 1
                          type: string
                          description: The branch, tag or commit of a Hub data set. If absent, `main` is read.
                        format:
                          default: auto
                          description: The format of the source's rows. `auto` means `preference` for dpo, `unpaired` for kto, and `prompt` for grpo and distill. For sft it picks each row's format by that row's columns.
                          enum:
                          - auto
                          - messages
                          - prompt-completion
                          - sharegpt
                          - alpaca
                          - gemini
                          - text
                          - preference
                          - unpaired
                          - prompt
                          type: string
                        columns:
                          default: {}
                          description: 'Maps the column names that a format expects to the names in the file, such as {prompt: question, completion: answer}. A dot reaches into a cell, as in request.messages, if no column has that name.'
                          maxProperties: 16
                          type: object
                          additionalProperties:
                            maxLength: 253
                            minLength: 1
                            type: string
                        templates:
                          default: {}
                          description: "Builds the columns that a format expects from the file's columns, with a Jinja template for each, such as {prompt: \"Ticket: {{ text }}\", completion: \"{{ category }}\"}. A cell is printed as it was typed, and is never read as Jinja."
                          maxProperties: 16
                          type: object
                          additionalProperties:
                            maxLength: 65536
                            type: string
                        encoding:
                          default: utf-8
                          description: The encoding of the source's text files, by Python's name for it, such as cp1252 or utf-16.
                          maxLength: 64
                          minLength: 1
                          type: string
                        raw:
                          default: false
                          description: Whether a row's prompt and completion are trained as they are written, with no chat template. A row with messages is then invalid.
                          type: boolean
                        repeat:
                          default: 1
                          description: How often each of the source's rows is used in an epoch, which weights the source in a mixture. 2 uses every row twice, and 0.25 uses a fixed quarter of the rows.
                          exclusiveMinimum: true
                          maximum: 1000
                          type: number
                          minimum: 0
                      required:
                      - path
                      type: object
                      x-kubernetes-validations:
                      - message: subset, split and revision are for a path that starts with hf://datasets/
                        rule: self.path.startsWith('hf://datasets/') || !(has(self.subset) || has(self.split) || has(self.revision))
                      - message: the keys of columns are our names (messages, conversations, tools, system, instruction, input, output, history, prompt, completion, text, chosen, rejected, label, images, audios, image, audio), and the values are the file's
                        rule: self.columns.all(name, name in ['messages', 'conversations', 'tools', 'system', 'instruction', 'input', 'output', 'history', 'prompt', 'completion', 'text', 'chosen', 'rejected', 'label', 'images', 'audios', 'image', 'audio'])
                      - message: the keys of templates are our names (messages, conversations, tools, system, instruction, input, output, history, prompt, completion, text, chosen, rejected, label, images, audios, image, audio)
                        rule: self.templates.all(name, name in ['messages', 'conversations', 'tools', 'system', 'instruction', 'input', 'output', 'history', 'prompt', 'completion', 'text', 'chosen', 'rejected', 'label', 'images', 'audios', 'image', 'audio'])
                    maxItems: 256
                    minItems: 1
                    type: array
                  eval:
                    default: []
                    description: The sources of the held-out rows (the validation set) that the model is evaluated on.
                    items:
                      description: 'One source of rows: files, or a data set on the Hugging Face Hub.'
                      properties:
                        path:
                          description: Where the source's rows are. This is a file, a folder or a glob, given as an s3:// URI or relative to the storage root, or a data set on the Hugging Face Hub, given as hf://datasets/<id>.
                          maxLength: 4096
                          minLength: 1
                          type: string
                        subset:
                          maxLength: 253
                          minLength: 1
                          type: string
                          description: The subset (configuration) of a Hub data set. If absent, the data set's default subset is read.
                        split:
                          maxLength: 253
                          minLength: 1
                          type: string
                          description: The split of a Hub data set. If absent, the split `train` is read.
                        revision:
                          maxLength: 253
                          minLength: 1
                          type: string
                          description: The branch, tag or commit of a Hub data set. If absent, `main` is read.
                        format:
                          default: auto
                          description: The format of the source's rows. `auto` means `preference` for dpo, `unpaired` for kto, and `prompt` for grpo and distill. For sft it picks each row's format by that row's columns.
                          enum:
                          - auto
                          - messages
                          - prompt-completion
                          - sharegpt
                          - alpaca
                          - gemini
                          - text
                          - preference
                          - unpaired
                          - prompt
                          type: string
                        columns:
                          default: {}
                          description: 'Maps the column names that a format expects to the names in the file, such as {prompt: question, completion: answer}. A dot reaches into a cell, as in request.messages, if no column has that name.'
                          maxProperties: 16
                          type: object
                          additionalProperties:
                            maxLength: 253
                            minLength: 1
                            type: string
                        templates:
                          default: {}
                          description: "Builds the columns that a format expects from the file's columns, with a Jinja template for each, such as {prompt: \"Ticket: {{ text }}\", completion: \"{{ category }}\"}. A cell is printed as it was typed, and is never read as Jinja."
                          maxProperties: 16
                          type: object
                          additionalProperties:
                            maxLength: 65536
                            type: string
                        encoding:
                          default: utf-8
                          description: The encoding of the source's text files, by Python's name for it, such as cp1252 or utf-16.
                          maxLength: 64
                          minLength: 1
                          type: string
                        raw:
                          default: false
                          description: Whether a row's prompt and completion are trained as they are written, with no chat template. A row with messages is then invalid.
                          type: boolean
                        repeat:
                          default: 1
                          description: How often each of the source's rows is used in an epoch, which weights the source in a mixture. 2 uses every row twice, and 0.25 uses a fixed quarter of the rows.
                          exclusiveMinimum: true
                          maximum: 1000
                          type: number
                          minimum: 0
                      required:
                      - path
                      type: object
                      x-kubernetes-validations:
                      - message: subset, split and revision are for a path that starts with hf://datasets/
                        rule: self.path.startsWith('hf://datasets/') || !(has(self.subset) || has(self.split) || has(self.revision))
                      - message: the keys of columns are our names (messages, conversations, tools, system, instruction, input, output, history, prompt, completion, text, chosen, rejected, label, images, audios, image, audio), and the values are the file's
                        rule: self.columns.all(name, name in ['messages', 'conversations', 'tools', 'system', 'instruction', 'input', 'output', 'history', 'prompt', 'completion', 'text', 'chosen', 'rejected', 'label', 'images', 'audios', 'image', 'audio'])
                      - message: the keys of templates are our names (messages, conversations, tools, system, instruction, input, output, history, prompt, completion, text, chosen, rejected, label, images, audios, image, audio)
                        rule: self.templates.all(name, name in ['messages', 'conversations', 'tools', 'system', 'instruction', 'input', 'output', 'history', 'prompt', 'completion', 'text', 'chosen', 'rejected', 'label', 'images', 'audios', 'image', 'audio'])
                    maxItems: 256
                    type: array
                  evalFraction:
                    exclusiveMaximum: true
                    exclusiveMinimum: true
                    type: number
                    description: The share of the training rows to hold out for evaluation, such as 0.02. It takes the place of `data.eval`.
                    minimum: 0
                    maximum: 1
                  maxLength:
                    maximum: 2147483647
                    minimum: 2
                    type: integer
                    description: The maximum sequence length, in tokens. If absent, it is the model's context length.
                  overlong:
                    default: fail
                    description: 'What happens to a row that is longer than `data.maxLength`: the job fails, the row is skipped, or the row is truncated and keeps its start. A long `text` row is always cut into pieces instead.'
                    enum:
                    - fail
                    - skip
                    - truncate
                    type: string
                  invalidRows:
                    default: fail
                    description: 'What happens to a row that cannot be read or has nothing to learn from: the job fails, or the row is skipped and counted in `status.data.skipped`.'
                    enum:
                    - fail
                    - skip
                    type: string
                  supervise:
                    default: all
                    description: The loss mask of a conversation. `all` trains on every assistant turn, and `last` only on the final one. The other roles' turns never have a loss.
                    enum:
                    - all
                    - last
                    type: string
                  shuffle:
                    default: true
                    description: Whether the rows are shuffled for each epoch, by `training.seed`. Otherwise they come in file order.
                    type: boolean
                  processorArgs:
                    default: {}
                    description: 'Settings for the processor of a model that takes pictures or sound, such as {size: {longest_edge: 512}}. The exported processor has them too.'
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                required:
                - train
                type: object
                x-kubernetes-validations:
                - message: set eval or evalFraction, not both
                  rule: '!has(self.evalFraction) || !has(self.eval) || size(self.eval) == 0'
                description: The data to train and evaluate on, and how its rows become sequences and loss masks.
              method:
                default: sft
                description: The training objective. `sft` (supervised fine-tuning) learns from answers, `dpo` (direct preference optimization) from chosen and rejected answers, `kto` (Kahneman-Tversky optimization) from answers that are rated good or bad, `grpo` (group relative policy optimization) from rewards for the model's own rollouts, and `distill` from a teacher's scores for them.
                enum:
                - sft
                - dpo
                - grpo
                - kto
                - distill
                type: string
              dpo:
                properties:
                  beta:
                    default: 0.1
                    description: DPO's beta, which scales the log-ratios between the policy and the reference model. The higher it is, the closer the model stays to the one that it started from.
                    exclusiveMinimum: true
                    type: number
                    minimum: 0
                type: object
                default:
                  beta: 0.1
                description: The settings of the method dpo. Other methods ignore them.
              grpo:
                properties:
                  generations:
                    default: 8
                    description: "The group size: how many episodes are run for each row. Without an agent, an episode is one completion of the row's prompt. An episode's advantage comes from comparing its reward with the others of its group."
                    maximum: 1024
                    minimum: 2
                    type: integer
                  maxNewTokens:
                    default: 256
                    description: The most tokens that one call of the model may generate. A completion also ends where its sequence reaches `data.maxLength`.
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                  temperature:
                    default: 1.0
                    description: The sampling temperature of the rollouts. It divides the logits both when sampling and in the loss, and overrides the temperature, top_p and top_k that an agent asks for in training.
                    minimum: 0.001
                    type: number
                  beta:
                    default: 0.0
                    description: The weight of the KL penalty for straying from the reference model, which is the model that the job started from. 0 turns the penalty off.
                    minimum: 0
                    type: number
                  rewards:
                    default: []
                    description: The reward functions that score each episode. They are optional beside an agent, whose own reward is added.
                    items:
                      description: One reward function for grpo.
                      properties:
                        name:
                          description: The reward's name in the metrics and in errors.
                          maxLength: 63
                          pattern: ^[A-Za-z0-9][-_.A-Za-z0-9]*$
                          type: string
                        weight:
                          default: 1.0
                          description: The reward's weight. A completion's total reward is the sum of all rewards, each times its weight.
                          type: number
                        source:
                          maxLength: 65536
                          minLength: 1
                          type: string
                          description: Python source that defines `reward(prompt, completion, **row)`, which returns a finite number or None. The function runs in the workers, and gets the row's other columns as keyword arguments. One that names `completions` scores a whole group, as in TRL.
                        entrypoint:
                          maxLength: 253
                          pattern: ^[^\s:/.]+(\.[^\s:/.]+)*:[^\s:/.]+(\.[^\s:/.]+)*$
                          type: string
                          description: The reward function as module:function, from `code.path` or the image. It takes the place of `source`.
                      required:
                      - name
                      type: object
                      x-kubernetes-validations:
                      - message: set exactly one of source and entrypoint
                        rule: has(self.source) != has(self.entrypoint)
                    maxItems: 32
                    type: array
                  agent:
                    description: The code that runs each episode, over as many turns and tool calls as it likes. The rows then need no prompt.
                    properties:
                      source:
                        maxLength: 65536
                        minLength: 1
                        type: string
                        description: Python source that defines `episode(client, model, **row)`, which returns the episode's reward or None.
                      entrypoint:
                        maxLength: 253
                        pattern: ^[^\s:/.]+(\.[^\s:/.]+)*:[^\s:/.]+(\.[^\s:/.]+)*$
                        type: string
                        description: The episode function as module:function, from `code.path` or the image. It takes the place of `source`.
                      external:
                        default: false
                        description: Whether the episodes are run by a script outside the job, which takes them from the client's `job.episodes()`.
                        type: boolean
                    type: object
                    x-kubernetes-validations:
                    - message: 'set exactly one of source, entrypoint and external: true'
                      rule: '[has(self.source), has(self.entrypoint), self.external].exists_one(present, present)'
                  maxCalls:
                    default: 32
                    description: The most calls of the model in one episode. A further call gets an error with the status 400.
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                  maxStaleness:
                    default: 0
                    description: The number of steps by which the policy that samples an episode may lag behind the one that trains on it. Above 0, generation goes on while the trainer steps.
                    maximum: 64
                    minimum: 0
                    type: integer
                  maxImportanceRatio:
                    default: 2.0
                    description: The cap on a token's importance ratio, which is its probability under the trainer over that under the sampler. The ratio is 1 with the built-in sampler and no staleness.
                    minimum: 1
                    type: number
                type: object
                x-kubernetes-validations:
                - message: set rewards, an agent, or both
                  rule: size(self.rewards) > 0 || has(self.agent)
                - message: each reward needs a name of its own
                  rule: self.rewards.all(one, self.rewards.exists_one(other, other.name == one.name))
                description: The settings of the method grpo, which requires them. Other methods ignore them.
              kto:
                properties:
                  beta:
                    default: 0.1
                    description: KTO's beta, which scales the log-ratio between the policy and the reference model. The higher it is, the closer the model stays to the one that it started from.
                    exclusiveMinimum: true
                    type: number
                    minimum: 0
                  desirableWeight:
                    default: 1.0
                    description: The weight of the loss of a row whose label is true. Raise it if such rows are the fewer.
                    minimum: 0
                    type: number
                  undesirableWeight:
                    default: 1.0
                    description: The weight of the loss of a row whose label is false. Raise it if such rows are the fewer.
                    minimum: 0
                    type: number
                type: object
                x-kubernetes-validations:
                - message: desirableWeight and undesirableWeight are both 0, so no row would count
                  rule: self.desirableWeight > 0.0 || self.undesirableWeight > 0.0
                default:
                  beta: 0.1
                  desirableWeight: 1.0
                  undesirableWeight: 1.0
                description: The settings of the method kto. Other methods ignore them.
              distill:
                properties:
                  teacher:
                    properties:
                      name:
                        maxLength: 253
                        minLength: 1
                        type: string
                        description: The teacher's id on the Hugging Face Hub, such as HuggingFaceTB/SmolLM2-360M-Instruct.
                      revision:
                        default: main
                        description: The branch, tag or commit of the teacher on the Hub. It is resolved to a commit once, and the run keeps that commit.
                        maxLength: 253
                        minLength: 1
                        type: string
                      path:
                        maxLength: 4096
                        minLength: 1
                        type: string
                        description: A folder that holds the teacher and its tokenizer, given as an s3:// URI or relative to the storage root.
                    type: object
                    x-kubernetes-validations:
                    - message: set exactly one of name and path
                      rule: has(self.name) != has(self.path)
                    description: The frozen model that scores the student's tokens. Both have to give their tokens the same ids.
                  generations:
                    default: 1
                    description: How many completions the student samples for each row.
                    maximum: 1024
                    minimum: 1
                    type: integer
                  maxNewTokens:
                    default: 256
                    description: The most tokens in a completion. It also ends where its sequence reaches `data.maxLength`.
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                  temperature:
                    default: 1.0
                    description: The temperature at which the student samples, and at which both models' log-probabilities are taken.
                    minimum: 0.001
                    type: number
                required:
                - teacher
                type: object
                description: The settings of the method distill, which requires them. Other methods ignore them.
              lora:
                properties:
                  rank:
                    default: 16
                    description: The rank (PEFT's `r`) of each LoRA update.
                    maximum: 65536
                    minimum: 1
                    type: integer
                  alpha:
                    default: 32
                    description: LoRA's alpha. Each update is scaled by alpha / rank.
                    exclusiveMinimum: true
                    type: number
                    minimum: 0
                  dropout:
                    default: 0.0
                    description: The probability of dropout on the adapter's input. Only sft trains with dropout.
                    exclusiveMaximum: true
                    minimum: 0
                    type: number
                    maximum: 1
                  targets:
                    default:
                    - all-linear
                    description: The names of the layers that get an adapter (the target modules), such as q_proj. `all-linear` is every attention and feed-forward projection, experts included, and neither a router nor the output head.
                    items:
                      maxLength: 253
                      minLength: 1
                      type: string
                    maxItems: 1024
                    minItems: 1
                    type: array
                  alsoTrain:
                    default: []
                    description: The names of layers that are trained whole beside the adapter, such as embed_tokens, lm_head or norm. They are exported as PEFT's `modules_to_save`.
                    items:
                      maxLength: 253
                      minLength: 1
                      type: string
                    maxItems: 1024
                    type: array
                type: object
                description: If present, even as {}, the job trains a new LoRA adapter on a frozen base model. Without `lora` and `model.adapter`, all weights train (full fine-tuning).
              training:
                properties:
                  epochs:
                    default: 1
                    description: The number of epochs to train for. A fraction is allowed, and is rounded up to a whole step.
                    exclusiveMinimum: true
                    type: number
                    minimum: 0
                  maxSteps:
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                    description: The number of optimizer steps to train for, including the parent's in a job with `continueFrom`. If it is set, `training.epochs` is ignored.
                  batchSize:
                    default: 32
                    description: 'The global batch size: the number of rows in one optimizer step, over all ranks. For dpo a row is a pair, and for grpo and distill a prompt. Gradient accumulation is automatic, so the batch is the same at any size.'
                    maximum: 1048576
                    minimum: 1
                    type: integer
                  learningRate:
                    minimum: 0
                    type: number
                    description: The peak learning rate. If absent, it is 2e-5 for sft and distill and 1e-6 for the other methods, or ten times that when an adapter is trained.
                  schedule:
                    default: cosine
                    description: The learning rate schedule after the warmup. `linear` and `cosine` decay towards zero over the rest of the run, and `constant` stays at the peak.
                    enum:
                    - constant
                    - linear
                    - cosine
                    type: string
                  warmupSteps:
                    default: 0
                    description: The number of warmup steps, over which the learning rate rises linearly from zero.
                    maximum: 2147483647
                    minimum: 0
                    type: integer
                  warmupRatio:
                    maximum: 1
                    minimum: 0
                    type: number
                    description: The warmup as a share of the job's steps, such as 0.03, which is rounded up to a whole step. It takes the place of `training.warmupSteps`.
                  weightDecay:
                    default: 0.0
                    description: AdamW's weight decay. It applies only to tensors of two or more dimensions, so not to biases and norms.
                    minimum: 0
                    type: number
                  adam:
                    properties:
                      beta1:
                        default: 0.9
                        description: AdamW's decay rate for the running mean of the gradient (the first moment).
                        exclusiveMaximum: true
                        minimum: 0
                        type: number
                        maximum: 1
                      beta2:
                        default: 0.999
                        description: AdamW's decay rate for the running mean of the squared gradient (the second moment).
                        exclusiveMaximum: true
                        minimum: 0
                        type: number
                        maximum: 1
                      epsilon:
                        default: 0.00000001
                        description: The constant that AdamW adds to the denominator of its update.
                        exclusiveMinimum: true
                        type: number
                        minimum: 0
                    type: object
                    default:
                      beta1: 0.9
                      beta2: 0.999
                      epsilon: 0.00000001
                    description: The constants of the optimizer, which is always AdamW.
                  maxGradNorm:
                    default: 1.0
                    description: The global norm that gradients are clipped to. 0 turns gradient clipping off.
                    minimum: 0
                    type: number
                  seed:
                    default: 42
                    description: The random seed. It decides the order of the rows, LoRA's initial weights, dropout and the sampling of rollouts.
                    maximum: 9007199254740992
                    minimum: 0
                    type: integer
                type: object
                x-kubernetes-validations:
                - message: set warmupSteps or warmupRatio, not both
                  rule: '!has(self.warmupRatio) || self.warmupSteps == 0'
                default:
                  epochs: 1.0
                  batchSize: 32
                  schedule: cosine
                  warmupSteps: 0
                  weightDecay: 0.0
                  adam:
                    beta1: 0.9
                    beta2: 0.999
                    epsilon: 0.00000001
                  maxGradNorm: 1.0
                  seed: 42
                description: The run's length, the global batch size, the optimizer and its schedule.
              storage:
                properties:
                  claimName:
                    maxLength: 253
                    minLength: 1
                    type: string
                    description: A PersistentVolumeClaim in the job's namespace. Every node has to mount it, so several nodes need ReadWriteMany. The workers see it as /storage, and the run folder is <claim>/<job name>.
                  uri:
                    maxLength: 4096
                    minLength: 1
                    type: string
                    description: A place in an S3 bucket, as s3://bucket/prefix. The run folder is <uri>/<namespace>/<job name>. The workers take their credentials, and any other endpoint, from the AWS_* variables.
                type: object
                x-kubernetes-validations:
                - message: set exactly one of claimName and uri
                  rule: has(self.claimName) != has(self.uri)
                - message: uri should be s3://bucket or s3://bucket/prefix
                  rule: "!has(self.uri) || self.uri.matches('^s3://[-.A-Za-z0-9_]+(/[^/]+)*/?$')"
                description: The storage root, which holds the run folder and which relative paths start from. A cluster requires it, and `finetune run` does not.
              continueFrom:
                properties:
                  job:
                    maxLength: 40
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                    type: string
                    description: The name of the parent job, in this namespace. This job waits while that one is still training, unless it has already saved `continueFrom.step`.
                  path:
                    maxLength: 4096
                    minLength: 1
                    type: string
                    description: The parent's run folder, given as an s3:// URI or relative to the storage root.
                  step:
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                    description: The step of the parent's checkpoint. If absent, the newest checkpoint is taken.
                type: object
                x-kubernetes-validations:
                - message: set exactly one of job and path
                  rule: has(self.job) != has(self.path)
                description: Another run, the parent, whose checkpoint this job copies and goes on from, with the optimizer's state and the step's number. The model and the adapter have to be the parent's, and all else may differ.
              code:
                properties:
                  path:
                    maxLength: 4096
                    minLength: 1
                    type: string
                    description: A folder of Python modules, given as an s3:// URI or relative to the storage root. It is copied into the run folder, and the run keeps that copy.
                  requirements:
                    default: []
                    description: Packages for pip to install, such as jiwer==4.0. Only the job's own functions see them, and the training libraries do not.
                    items:
                      maxLength: 1024
                      pattern: ^[^-\s]
                      type: string
                    maxItems: 256
                    type: array
                type: object
                description: The job's own Python, for the `entrypoint` of an agent, rewards and metrics, and the packages that they need.
              strategy:
                properties:
                  type:
                    default: auto
                    description: The engine that distributes the training. `auto` is ddp, or fsdp where ddp would not fit in memory.
                    enum:
                    - auto
                    - ddp
                    - fsdp
                    - deepspeed
                    - megatron
                    - megatron-fsdp
                    type: string
                  precision:
                    default: auto
                    description: The precision of the forward and backward passes (mixed precision). On CUDA `auto` is bf16, or fp16 on a GPU without bf16. On CPU it is fp32, unless only bf16 fits. Trainable master weights and optimizer moments are always fp32.
                    enum:
                    - auto
                    - bf16
                    - fp16
                    - fp32
                    type: string
                  microBatchTokens:
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                    description: The most tokens in a micro-batch, which always holds at least one sequence. A rank runs as many micro-batches as its share of `training.batchSize` needs, with gradient accumulation, so this field changes memory and speed but not the batch. Context-parallel ranks divide these tokens among them. If absent, it is chosen to fit in memory.
                  activationCheckpointing:
                    default: auto
                    description: Activation (gradient) checkpointing. `full` saves the most memory, by computing each layer again in the backward pass. `selective` keeps the results of the large matrix products and of attention, and computes the rest again. `auto` takes the first of `none`, `selective` and `full` that fits in memory.
                    enum:
                    - auto
                    - none
                    - selective
                    - full
                    type: string
                  compile:
                    default: false
                    description: Whether the model's layers are compiled with torch.compile. If that fails, or gives other results than the uncompiled model, the job goes on uncompiled and says why.
                    type: boolean
                  offload:
                    default: none
                    description: What is offloaded to host (CPU) memory. `optimizer` offloads the optimizer state, and `all` also the weights.
                    enum:
                    - none
                    - optimizer
                    - all
                    type: string
                  encoderCacheMegabytes:
                    default: 16384
                    description: The most space, in millions of bytes, for keeping a frozen encoder's outputs, so that it sees each picture or clip once. Those that do not fit are computed each time, and 0 keeps none.
                    maximum: 2147483647
                    minimum: 0
                    type: integer
                  fsdp:
                    properties:
                      sharding:
                        default: full
                        description: What FSDP shards. `full` shards the weights, the gradients and the optimizer state, like ZeRO stage 3, and keeps the weights gathered through a step only with memory to spare. `grad-op` always does, like ZeRO stage 2. `hybrid` shards within a node and replicates across nodes (HSDP). `none` replicates everything.
                        enum:
                        - full
                        - grad-op
                        - hybrid
                        - none
                        type: string
                    type: object
                    default:
                      sharding: full
                    description: The settings of the fsdp and megatron-fsdp engines. Other engines ignore them.
                  deepspeed:
                    properties:
                      stage:
                        default: 2
                        description: The ZeRO stage. Stage 1 shards the optimizer state, stage 2 also the gradients, and stage 3 also the weights.
                        maximum: 3
                        minimum: 1
                        type: integer
                    type: object
                    default:
                      stage: 2
                    description: The settings of the deepspeed engine. Other engines ignore them.
                  parallelism:
                    properties:
                      tensor:
                        default: 1
                        description: "The degree of tensor parallelism: how many ranks share each layer's matrices."
                        maximum: 1024
                        minimum: 1
                        type: integer
                      pipeline:
                        default: 1
                        description: 'The degree of pipeline parallelism: the number of pipeline stages, each of which holds consecutive layers.'
                        maximum: 1024
                        minimum: 1
                        type: integer
                      expert:
                        default: 1
                        description: "The degree of expert parallelism: how many ranks share each layer's experts. They are drawn from the tensor-parallel, context-parallel and data-parallel ranks."
                        maximum: 1024
                        minimum: 1
                        type: integer
                      context:
                        default: 1
                        description: "The degree of context parallelism: how many ranks share each micro-batch's tokens, for sequences that are too long for one device. Every engine has it. With `strategy.type: auto`, a degree of 1 is raised if one sequence would not fit otherwise."
                        maximum: 1024
                        minimum: 1
                        type: integer
                    type: object
                    default:
                      tensor: 1
                      pipeline: 1
                      expert: 1
                      context: 1
                    description: The degrees of parallelism. All but `context` need the megatron engine. The remaining ranks are data parallel.
                type: object
                x-kubernetes-validations:
                - message: 'offload: optimizer needs type deepspeed or megatron'
                  rule: self.offload != 'optimizer' || self.type in ['deepspeed', 'megatron']
                - message: 'offload: all needs type fsdp, or deepspeed at stage 3'
                  rule: self.offload != 'all' || self.type == 'fsdp' || (self.type == 'deepspeed' && self.deepspeed.stage == 3)
                - message: tensor, pipeline or expert parallelism above 1 needs type megatron
                  rule: self.type == 'megatron' || self.parallelism.tensor * self.parallelism.pipeline * self.parallelism.expert == 1
                default:
                  type: auto
                  precision: auto
                  activationCheckpointing: auto
                  compile: false
                  offload: none
                  encoderCacheMegabytes: 16384
                  fsdp:
                    sharding: full
                  deepspeed:
                    stage: 2
                  parallelism:
                    context: 1
                    expert: 1
                    pipeline: 1
                    tensor: 1
                description: The engine that distributes the training, and the settings that trade memory for speed.
              workers:
                properties:
                  nodes:
                    default: 1
                    description: The number of worker pods. The world size is this number times the ranks in each pod.
                    maximum: 4096
                    minimum: 1
                    type: integer
                  minNodes:
                    maximum: 4096
                    minimum: 1
                    type: integer
                    description: The fewest pods that the job trains on. A value below `workers.nodes` makes the job elastic, so that it goes on while the other pods are missing. A job in a Kueue queue cannot be elastic.
                  settleSeconds:
                    default: 15
                    description: How many seconds further pods must have been ready before an elastic job regroups to take them in.
                    maximum: 2147483647
                    minimum: 0
                    type: integer
                  processesPerNode:
                    maximum: 256
                    minimum: 1
                    type: integer
                    description: The number of ranks (training processes) in each pod. If absent, there is one for each GPU that the worker container asks for, or one in all if it asks for none.
                  profile:
                    maxLength: 253
                    minLength: 1
                    type: string
                    description: One of the chart's `worker.profiles`, which are named sets of resources, pod template and environment. The job's own settings win over it. An edit replaces the pods.
                  image:
                    maxLength: 4096
                    minLength: 1
                    type: string
                    description: The worker's container image. If absent, the job takes the operator's default, which the chart sets, and keeps it once it has finished a step. An edit replaces the pods.
                  resources:
                    properties:
                      requests:
                        default: {}
                        description: 'The resources that the worker container requests from the scheduler. Write a fraction as text, such as cpu: 500m.'
                        maxProperties: 32
                        type: object
                        additionalProperties:
                          x-kubernetes-int-or-string: true
                      limits:
                        default: {}
                        description: 'The most of each resource that the worker container may use. GPUs go here, such as nvidia.com/gpu: 8.'
                        maxProperties: 32
                        type: object
                        additionalProperties:
                          x-kubernetes-int-or-string: true
                    type: object
                    default:
                      requests: {}
                      limits: {}
                    description: The worker container's resource requests and limits. An edit replaces the pods.
                  env:
                    default: []
                    description: The workers' environment variables, in the same form as on a container. An edit replaces the pods.
                    items:
                      properties:
                        name:
                          description: The environment variable's name.
                          maxLength: 1024
                          minLength: 1
                          type: string
                        value:
                          maxLength: 129024
                          type: string
                          description: The environment variable's value.
                        valueFrom:
                          type: object
                          description: Where the environment variable's value comes from, such as a secretKeyRef, in the same form as on a container.
                          x-kubernetes-preserve-unknown-fields: true
                      required:
                      - name
                      type: object
                    maxItems: 1024
                    type: array
                  envFrom:
                    default: []
                    description: Secrets and ConfigMaps that the workers take environment variables from, in the same form as on a container. An edit replaces the pods.
                    items:
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    maxItems: 256
                    type: array
                  podTemplate:
                    default: {}
                    description: A pod's `metadata` and `spec`, which are merged over the generated pod. Lists of named items are merged by name, and the container is called `worker`. An edit replaces the pods.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                type: object
                x-kubernetes-validations:
                - message: minNodes cannot be more than nodes
                  rule: '!has(self.minNodes) || self.minNodes <= self.nodes'
                default:
                  nodes: 1
                  settleSeconds: 15
                  resources:
                    limits: {}
                    requests: {}
                  env: []
                  envFrom: []
                  podTemplate: {}
                description: The number of worker pods and ranks, and what the pods are made of.
              rollouts:
                properties:
                  engine:
                    default: builtin
                    description: The sampler. `builtin` comes with the worker, and `vllm` is vLLM's own server in the rollout pods.
                    enum:
                    - builtin
                    - vllm
                    type: string
                  replicas:
                    default: 0
                    description: The number of rollout pods. With 0, the built-in sampler takes turns with training on the workers' own devices. Above 0 it can be changed while the job trains, without a new attempt.
                    maximum: 256
                    minimum: 0
                    type: integer
                  concurrency:
                    default: 64
                    description: The most episodes that run at once, and the most calls of rewards.
                    maximum: 16384
                    minimum: 1
                    type: integer
                  episodeTimeoutSeconds:
                    default: 600
                    description: An episode that takes more seconds than this has failed, and is left out of its group.
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                  tensorParallel:
                    default: 1
                    description: The number of GPUs in each rollout pod that vLLM splits the model over.
                    maximum: 1024
                    minimum: 1
                    type: integer
                  image:
                    maxLength: 4096
                    minLength: 1
                    type: string
                    description: The sampler's container image in the rollout pods. If absent, it is the workers' image for `builtin`, and the chart's image of vLLM for `vllm`. An edit replaces the rollout pods.
                  resources:
                    properties:
                      requests:
                        default: {}
                        description: 'The resources that the worker container requests from the scheduler. Write a fraction as text, such as cpu: 500m.'
                        maxProperties: 32
                        type: object
                        additionalProperties:
                          x-kubernetes-int-or-string: true
                      limits:
                        default: {}
                        description: 'The most of each resource that the worker container may use. GPUs go here, such as nvidia.com/gpu: 8.'
                        maxProperties: 32
                        type: object
                        additionalProperties:
                          x-kubernetes-int-or-string: true
                    type: object
                    default:
                      requests: {}
                      limits: {}
                    description: The sampler's resource requests and limits in each rollout pod. An edit replaces the rollout pods.
                  env:
                    default: []
                    description: The rollout pods' environment variables, in addition to `workers.env`. An edit replaces the rollout pods.
                    items:
                      properties:
                        name:
                          description: The environment variable's name.
                          maxLength: 1024
                          minLength: 1
                          type: string
                        value:
                          maxLength: 129024
                          type: string
                          description: The environment variable's value.
                        valueFrom:
                          type: object
                          description: Where the environment variable's value comes from, such as a secretKeyRef, in the same form as on a container.
                          x-kubernetes-preserve-unknown-fields: true
                      required:
                      - name
                      type: object
                    maxItems: 1024
                    type: array
                  podTemplate:
                    default: {}
                    description: A pod's `metadata` and `spec`, which are merged over each rollout pod as `workers.podTemplate` is over a worker. An edit replaces the rollout pods.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                type: object
                x-kubernetes-validations:
                - message: engine vllm needs replicas above 0, since it runs in pods of its own
                  rule: self.engine != 'vllm' || self.replicas > 0
                - message: tensorParallel above 1 needs engine vllm
                  rule: self.tensorParallel == 1 || self.engine == 'vllm'
                default:
                  engine: builtin
                  replicas: 0
                  concurrency: 64
                  episodeTimeoutSeconds: 600
                  tensorParallel: 1
                  resources:
                    limits: {}
                    requests: {}
                  env: []
                  podTemplate: {}
                description: Where grpo and distill generate, and how many episodes run at once. Other methods ignore it.
              checkpoint:
                properties:
                  everySeconds:
                    default: 300
                    description: The seconds from the end of one checkpoint's save to the start of the next.
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                  everySteps:
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                    description: A checkpoint is also saved after each step whose number is a multiple of this.
                  keep:
                    default: 2
                    description: How many of the newest checkpoints are kept.
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                type: object
                default:
                  everySeconds: 300
                  keep: 2
                description: When checkpoints are saved, and how many are kept.
              evaluation:
                properties:
                  everySteps:
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                    description: The model is evaluated after each step whose number is a multiple of this. It is always evaluated before the first step and after the last.
                  keepBest:
                    default: true
                    description: Whether each evaluated step is saved, and the best checkpoint is kept beside the newest ones.
                    type: boolean
                  metrics:
                    default: []
                    description: The metrics of generated answers. With any, each evaluation lets the model answer every held-out row greedily, stores the answers in the run folder, and reports each metric's mean.
                    items:
                      description: One way to score the model's answers to the held-out rows.
                      properties:
                        name:
                          description: The metric's name. The built-in ones, which need nothing else, are exactMatch, validJson, jsonMatch, toolCallMatch and wordErrorRate.
                          maxLength: 63
                          pattern: ^[A-Za-z0-9][-_.A-Za-z0-9]*$
                          type: string
                        source:
                          maxLength: 65536
                          minLength: 1
                          type: string
                          description: Python source that defines `metric(prompt, completion, expected, **row)`, which returns a finite number.
                        entrypoint:
                          maxLength: 253
                          pattern: ^[^\s:/.]+(\.[^\s:/.]+)*:[^\s:/.]+(\.[^\s:/.]+)*$
                          type: string
                          description: The metric's function as module:function, from `code.path` or the image. It takes the place of `source`.
                      required:
                      - name
                      type: object
                      x-kubernetes-validations:
                      - message: set source or entrypoint, not both
                        rule: '!has(self.source) || !has(self.entrypoint)'
                      - message: a metric needs source or entrypoint, unless it is one of exactMatch, validJson, jsonMatch, toolCallMatch, wordErrorRate
                        rule: has(self.source) || has(self.entrypoint) || self.name in ['exactMatch', 'validJson', 'jsonMatch', 'toolCallMatch', 'wordErrorRate']
                    maxItems: 16
                    type: array
                  maxNewTokens:
                    default: 256
                    description: The most tokens in an answer that is generated for `evaluation.metrics`.
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                  best:
                    maxLength: 63
                    pattern: ^[A-Za-z0-9][-_.A-Za-z0-9]*$
                    type: string
                    description: The one of `evaluation.metrics` that picks the best checkpoint, by its highest value, or by its lowest if its name ends in ErrorRate. If absent, the lowest evaluation loss does.
                type: object
                x-kubernetes-validations:
                - message: each metric needs a name of its own
                  rule: self.metrics.all(one, self.metrics.exists_one(other, other.name == one.name))
                - message: best has to be the name of one of the metrics
                  rule: '!has(self.best) || self.metrics.exists(metric, metric.name == self.best)'
                default:
                  keepBest: true
                  metrics: []
                  maxNewTokens: 256
                description: When and how the model is evaluated, if the job has held-out rows.
              output:
                properties:
                  merge:
                    default: false
                    description: Whether a job that trains an adapter also writes merged/, the whole model with the adapter merged into its weights.
                    type: boolean
                  dtype:
                    default: auto
                    description: The dtype of the exported weights, an adapter's too. `auto` keeps the dtype that the base model is stored in.
                    enum:
                    - auto
                    - bf16
                    - fp16
                    - fp32
                    type: string
                  snapshotEverySteps:
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                    description: A loadable model or adapter is written into snapshots/ after each step whose number is a multiple of this.
                type: object
                default:
                  merge: false
                  dtype: auto
                description: Which models are written in addition to the final one in model/.
              tracking:
                properties:
                  tensorboard:
                    properties: {}
                    type: object
                    description: If present, as {}, TensorBoard event files are written into tensorboard/ in the run folder.
                  mlflow:
                    properties:
                      uri:
                        maxLength: 4096
                        minLength: 1
                        type: string
                        description: The MLflow tracking server. If absent, it is MLFLOW_TRACKING_URI. Credentials come from the MLFLOW_* variables.
                      experiment:
                        maxLength: 253
                        minLength: 1
                        type: string
                        description: The MLflow experiment, which is created if need be. If absent, it is the job's name.
                    type: object
                    description: If present, even as {}, the metrics of all attempts are logged to one MLflow run.
                  wandb:
                    properties:
                      project:
                        maxLength: 253
                        minLength: 1
                        type: string
                        description: The Weights & Biases project. If absent, it is WANDB_PROJECT, or else `finetune`. The API key comes from WANDB_API_KEY.
                    type: object
                    description: If present, even as {}, the metrics of all attempts are logged to one Weights & Biases run.
                type: object
                default: {}
                description: The experiment trackers that get the metrics, in addition to metrics.jsonl. A tracker's trouble never fails or stalls the job.
              failurePolicy:
                properties:
                  maxFailures:
                    default: 3
                    description: The job fails after more failures than this with no new checkpoint between them. Preemptions do not count.
                    maximum: 2147483647
                    minimum: 0
                    type: integer
                  hangTimeoutSeconds:
                    default: 600
                    description: A rank that makes no progress for this many seconds has hung, which counts as a failure.
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                  rewardTimeoutSeconds:
                    default: 60
                    description: The job fails if one call of a reward's or a metric's function takes more seconds than this, or than `failurePolicy.hangTimeoutSeconds`.
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                  gracePeriodSeconds:
                    default: 120
                    description: The seconds that workers get to finish their step and save a checkpoint when they are asked to stop. An edit replaces the pods.
                    maximum: 2147483647
                    minimum: 0
                    type: integer
                  handoverSeconds:
                    default: 0
                    description: An evicted pod saves, and then trains on while its replacement starts, for at most this many seconds and half of `failurePolicy.gracePeriodSeconds`. Its node has to live that long, and for one more save.
                    maximum: 2147483647
                    minimum: 0
                    type: integer
                type: object
                default:
                  maxFailures: 3
                  hangTimeoutSeconds: 600
                  rewardTimeoutSeconds: 60
                  gracePeriodSeconds: 120
                  handoverSeconds: 0
                description: How many failures the job survives, and how long it waits for a rank, a reward or a shutdown.
              suspend:
                default: false
                description: Whether the job is paused. Setting it to true saves a checkpoint and frees the pods, and setting it back resumes from the same step.
                type: boolean
              ttlSecondsAfterFinished:
                maximum: 2147483647
                minimum: 0
                type: integer
                description: The job and its pods are deleted this many seconds after it has succeeded or failed. Its files stay.
              activeDeadlineSeconds:
                maximum: 2147483647
                minimum: 1
                type: integer
                description: The job saves a checkpoint and fails this many seconds after its pods were first asked for. Time in a Kueue queue does not count, and a suspension starts that clock again.
            required:
            - model
            - data
            - storage
            type: object
            x-kubernetes-validations:
            - message: the ranks (workers.nodes times workers.processesPerNode) must be a multiple of strategy.parallelism's tensor times context times pipeline, and of its expert times pipeline
              rule: "(!has(self.workers.processesPerNode) && (size(dyn(self.workers.podTemplate)) > 0 || has(self.workers.profile) || self.workers.resources.limits.exists(name, name.endsWith('/gpu')) || self.workers.resources.requests.exists(name, name.endsWith('/gpu')))) || [self.strategy.parallelism.tensor * self.strategy.parallelism.context, self.strategy.parallelism.expert].all(degree, self.workers.nodes * (has(self.workers.processesPerNode) ? self.workers.processesPerNode : 1) % (degree * self.strategy.parallelism.pipeline) == 0)"
            - message: method grpo needs grpo.rewards or grpo.agent
              rule: self.method != 'grpo' || has(self.grpo)
            - message: method distill needs distill.teacher
              rule: self.method != 'distill' || has(self.distill)
            - message: method dpo needs data of the format preference, and no other method reads that
              rule: self.data.train.all(source, source.format == 'auto' || (source.format == 'preference') == (self.method in ['dpo'])) && (!has(self.data.eval) || self.data.eval.all(source, source.format == 'auto' || (source.format == 'preference') == (self.method in ['dpo'])))
            - message: method grpo needs data of the format prompt, as does distill, and no other method reads that
              rule: self.data.train.all(source, source.format == 'auto' || (source.format == 'prompt') == (self.method in ['grpo', 'distill'])) && (!has(self.data.eval) || self.data.eval.all(source, source.format == 'auto' || (source.format == 'prompt') == (self.method in ['grpo', 'distill'])))
            - message: method kto needs data of the format unpaired, and no other method reads that
              rule: self.data.train.all(source, source.format == 'auto' || (source.format == 'unpaired') == (self.method in ['kto'])) && (!has(self.data.eval) || self.data.eval.all(source, source.format == 'auto' || (source.format == 'unpaired') == (self.method in ['kto'])))
            - message: 'set lora or model.adapter, not both: an adapter brings its own settings'
              rule: '!has(self.lora) || !has(self.model.adapter)'
            - message: model.quantization nf4 needs lora or model.adapter, since quantized weights cannot train
              rule: self.model.quantization == 'none' || has(self.lora) || has(self.model.adapter)
            - message: model.quantization nf4 needs strategy.type auto, ddp or fsdp
              rule: self.model.quantization == 'none' || self.strategy.type in ['auto', 'ddp', 'fsdp']
            - message: evaluation.everySteps needs data.eval or data.evalFraction
              rule: '!has(self.evaluation.everySteps) || has(self.data.evalFraction) || (has(self.data.eval) && size(self.data.eval) > 0)'
            - message: evaluation.metrics needs data.eval or data.evalFraction
              rule: size(self.evaluation.metrics) == 0 || has(self.data.evalFraction) || (has(self.data.eval) && size(self.data.eval) > 0)
            description: What to train and how to run it. What to train (model, data, method and its block, lora, training, storage, continueFrom and code) is fixed once the first step has finished. The other fields can be edited at any time.
          status:
            properties:
              phase:
                description: "The job's phase: Pending, Starting, Running, Recovering, Suspended, Succeeded or Failed."
                enum:
                - Pending
                - Starting
                - Running
                - Recovering
                - Suspended
                - Succeeded
                - Failed
                type: string
              reason:
                type: string
                description: Why the job is in its phase, in one CamelCase word.
              message:
                type: string
                description: Why the job is in its phase, and what to do about it if there is a cure.
              observedGeneration:
                default: -1
                description: The generation of the spec that this status describes. It is -1 until the operator has seen the job.
                type: integer
              conditions:
                default: []
                description: "The job's conditions: Ready (running or succeeded), Reconciling, Stalled, Succeeded and Failed."
                items:
                  properties:
                    type:
                      description: "The condition's name: Ready, Reconciling, Stalled, Succeeded or Failed."
                      type: string
                    status:
                      description: Whether the condition holds.
                      enum:
                      - 'True'
                      - 'False'
                      type: string
                    reason:
                      description: Why the job is in its phase, in one CamelCase word.
                      type: string
                    message:
                      description: Why the job is in its phase, in sentences.
                      type: string
                    lastTransitionTime:
                      description: When the condition's `status` last changed.
                      format: date-time
                      type: string
                    observedGeneration:
                      description: The generation of the spec that the condition describes.
                      type: integer
                  required:
                  - type
                  - status
                  - reason
                  - message
                  - lastTransitionTime
                  - observedGeneration
                  type: object
                type: array
                x-kubernetes-list-type: map
                x-kubernetes-list-map-keys:
                - type
              runId:
                type: string
                description: The run's id. It is set when the first step has finished, and from then on the fields that say what to train are fixed.
              attempt:
                default: 0
                description: The number of the latest attempt, counted from 1. Each attempt is a new process group.
                type: integer
              preemptions:
                default: 0
                description: The number of attempts that the cluster ended. They do not count towards `failurePolicy.maxFailures`.
                type: integer
              failures:
                default: 0
                description: The number of attempts that ended in a crash or a hang, over the job's whole life.
                type: integer
              consecutiveFailures:
                default: 0
                description: The number of failures since the last new checkpoint or edit. The job fails once it is above `failurePolicy.maxFailures`.
                type: integer
              strategy:
                type: string
                description: The engine that the job runs under, with `auto` resolved.
              device:
                type: string
                description: "The device that the leader trains on: cpu, or the GPU's name. For a finished run it is the device of the last step."
              worldSize:
                type: integer
                description: 'The world size: the number of ranks in the latest attempt.'
              rollouts:
                properties:
                  replicas:
                    description: The number of rollout pods that the job should have now. It is 0 while the job is suspended or finished.
                    type: integer
                  ready:
                    description: The number of rollout pods whose sampler takes calls.
                    type: integer
                  restarts:
                    default: 0
                    description: The number of rollout pods that have crashed or been lost and were replaced, over the job's whole life.
                    type: integer
                  reason:
                    type: string
                    description: Why a rollout pod is not ready, in one CamelCase word.
                  message:
                    type: string
                    description: Why a rollout pod is not ready, in sentences.
                required:
                - replicas
                - ready
                type: object
                description: The state of the job's rollout pods, if it has had any.
              workerImage:
                type: string
                description: The operator's default image, which the job keeps once it has finished a step. The pods use it unless `workers.image` is set.
              platform:
                type: string
                description: The chart's settings for this job's pods as JSON, unless all are defaults. The client builds its pod for moving files from them, since a job's owner cannot read the chart.
              startTime:
                format: date-time
                type: string
                description: When the operator first asked for the job's pods.
              completionTime:
                format: date-time
                type: string
                description: When the job succeeded or failed. It is cleared if an edit starts a failed job again.
              usage:
                properties:
                  gpuSeconds:
                    default: 0
                    description: The seconds for which the job's pods have held GPUs, times those GPUs. A pod holds them from its scheduling to its exit, whether or not it trains.
                    type: integer
                  tokens:
                    default: 0
                    description: The tokens that the run has trained on, which is the sum of `tokens` over the lines of metrics.jsonl.
                    type: integer
                type: object
                default:
                  gpuSeconds: 0
                  tokens: 0
                description: What the job has used, over all its attempts.
              data:
                properties:
                  rows:
                    description: The number of rows in one epoch of training, with their repeats.
                    type: integer
                  skipped:
                    default: 0
                    description: The number of rows that were left out as invalid or too long.
                    type: integer
                  truncated:
                    default: 0
                    description: The number of rows that were cut to `data.maxLength`.
                    type: integer
                  evalRows:
                    type: integer
                    description: The number of held-out rows that the model is evaluated on. Held-out rows that were skipped or cut are counted in `skipped` and `truncated`, with the training rows.
                required:
                - rows
                type: object
                description: How many rows are trained on, held out, skipped and truncated.
              progress:
                properties:
                  step:
                    description: The number of the last finished optimizer step.
                    type: integer
                  totalSteps:
                    description: The number of optimizer steps in the whole run.
                    type: integer
                  loss:
                    type: number
                    description: The training loss of the last finished step.
                  reward:
                    type: number
                    description: The mean reward of the last finished step, if the method has rewards.
                  tokensPerSecond:
                    type: integer
                    description: The recent throughput in tokens per second, over all ranks.
                  etaSeconds:
                    type: integer
                    description: The seconds that are left at the recent speed.
                required:
                - step
                - totalSteps
                type: object
                description: How far the run is. It is updated at most every 10 seconds, and less often when the operator has many jobs.
              summary:
                properties:
                  step:
                    description: The last finished step and the run's total, such as 40/100.
                    type: string
                  loss:
                    type: string
                    description: The last step's loss, to four digits.
                  remaining:
                    type: string
                    description: The time that a running job still needs at its recent speed, such as 3h20m.
                required:
                - step
                type: object
                description: The progress in the short texts that `kubectl get` shows.
              evaluation:
                properties:
                  step:
                    description: The latest step that was evaluated. Until there is one, it is the step that the job started from.
                    type: integer
                  loss:
                    description: The method's loss on the held-out rows. For grpo it is the mean reward, negated.
                    type: number
                  accuracy:
                    type: number
                    description: "For sft, the token accuracy: the share of supervised tokens that were the model's likeliest, given the right tokens before them. It is not the share of right answers, which `metrics` has. For dpo, the share of pairs that the model ranks correctly, and for kto the share of rows that it puts on their label's side."
                  metrics:
                    default: {}
                    description: The mean of each of `evaluation.metrics`, over the answers that the model generated for the held-out rows.
                    maxProperties: 16
                    type: object
                    additionalProperties:
                      type: number
                  baseline:
                    properties:
                      loss:
                        description: The method's loss on the held-out rows before the job's first step.
                        type: number
                      accuracy:
                        type: number
                        description: The method's accuracy on the held-out rows before the job's first step.
                      metrics:
                        default: {}
                        description: The mean of each of `evaluation.metrics` before the job's first step.
                        maxProperties: 16
                        type: object
                        additionalProperties:
                          type: number
                    required:
                    - loss
                    type: object
                    description: The same figures before the job's first step.
                  best:
                    properties:
                      step:
                        description: The step after which the checkpoint was saved.
                        type: integer
                      uri:
                        description: The checkpoint's folder, as the workers see it.
                        type: string
                    required:
                    - step
                    - uri
                    type: object
                    description: The best checkpoint by `evaluation.best` or else by the evaluation loss, if `evaluation.keepBest` is true.
                  bestLoss:
                    type: number
                    description: The evaluation loss of the best checkpoint.
                  bestMetrics:
                    default: {}
                    description: The mean of each of `evaluation.metrics` at the best checkpoint.
                    maxProperties: 16
                    type: object
                    additionalProperties:
                      type: number
                required:
                - step
                - loss
                type: object
                description: The latest evaluation on the held-out rows, and the best checkpoint.
              checkpoint:
                properties:
                  step:
                    description: The step after which the checkpoint was saved.
                    type: integer
                  uri:
                    description: The checkpoint's folder, as the workers see it.
                    type: string
                required:
                - step
                - uri
                type: object
                description: The newest complete checkpoint.
              resumedFromStep:
                type: integer
                description: The step of the checkpoint that the latest attempt started from.
              lostSteps:
                default: 0
                description: The number of finished steps that had to be done again after an interruption.
                type: integer
              goodput:
                type: number
                description: "The share of the job's time that went into kept steps: their seconds, over the seconds since the first step began, less any suspension."
              episodePort:
                type: integer
                description: With `grpo.agent.external`, the loopback port in the leader's pod at which the attempt offers its episodes.
              output:
                properties:
                  model:
                    description: The folder of the trained model or adapter, as the workers see it.
                    type: string
                  merged:
                    type: string
                    description: The folder of the model with its adapter merged in, if `output.merge` asked for it.
                required:
                - model
                type: object
                description: The folders of the models that the job has written.
              lifecycle:
                properties:
                  roster:
                    default: []
                    description: The names of the job's replicas, which are the pods that should exist, by slot.
                    items:
                      type: string
                    type: array
                  rollouts:
                    properties:
                      shape:
                        description: A digest of the fields that the rollout pods were made from. When it changes, they are replaced.
                        type: string
                      slots:
                        default: []
                        description: The rollout pods that should exist, by index.
                        items:
                          description: One index among a job's rollout pods, whose counts outlast the pod that holds it.
                          properties:
                            name:
                              description: The name of the index's present pod.
                              type: string
                            isReady:
                              default: false
                              description: Whether the attempt's leader is told to call the pod.
                              type: boolean
                            samplerPort:
                              type: integer
                              description: The port of the pod's sampler, once that has been ready.
                            chartDefaults:
                              type: string
                              description: A digest of the chart's settings that the pod was made from.
                            hasEnded:
                              default: false
                              description: Whether the pod has crashed or been lost, and waits to be replaced.
                              type: boolean
                            retryAt:
                              format: date-time
                              type: string
                              description: When the back-off ends, so that the pod is replaced.
                            setback:
                              description: Why the index's last pod ended, until a new one is ready.
                              properties:
                                kind:
                                  description: The kind of cause, which decides whether it counts as a preemption, as a failure or as neither.
                                  enum:
                                  - Requested
                                  - Preemption
                                  - Failure
                                  - Invalid
                                  - Waiting
                                  type: string
                                reason:
                                  description: The cause in one CamelCase word.
                                  type: string
                                message:
                                  description: The cause in a sentence.
                                  type: string
                              required:
                              - kind
                              - reason
                              - message
                              type: object
                            failures:
                              default: 0
                              description: The number of this index's pods that have crashed since the last new checkpoint or edit.
                              type: integer
                            interruptions:
                              default: 0
                              description: The number of them that have ended for any other cause in that time.
                              type: integer
                          required:
                          - name
                          type: object
                        type: array
                      failure:
                        description: The cause with which the rollout pods fail the job, once its attempt has saved.
                        properties:
                          kind:
                            description: The kind of cause, which decides whether it counts as a preemption, as a failure or as neither.
                            enum:
                            - Requested
                            - Preemption
                            - Failure
                            - Invalid
                            - Waiting
                            type: string
                          reason:
                            description: The cause in one CamelCase word.
                            type: string
                          message:
                            description: The cause in a sentence.
                            type: string
                        required:
                        - kind
                        - reason
                        - message
                        type: object
                    required:
                    - shape
                    type: object
                    description: The same for the job's rollout pods.
                  incarnation:
                    default: 0
                    description: A counter that rises whenever a slot gets a new pod, so that no pod name is used twice.
                    type: integer
                  shape:
                    type: string
                    description: A digest of the fields that the replicas were made from. When it changes, the pods are replaced.
                  podGroup:
                    type: string
                    description: The name of the Kueue pod group that the replicas form.
                  parent:
                    properties:
                      name:
                        description: The name of the parent job, which is the one in `model.fromJob` or `continueFrom.job`.
                        type: string
                      folder:
                        description: The parent job's run folder, as this job's workers see it.
                        type: string
                      claimName:
                        type: string
                        description: The parent job's PersistentVolumeClaim, if it differs from this job's.
                      storage:
                        type: string
                        description: A digest of this job's `storage`, on which the parent's `folder` and `claimName` depend.
                    required:
                    - name
                    - folder
                    type: object
                    description: The finished job that this one starts from. It is recorded here because that job may be deleted.
                  continued:
                    properties:
                      name:
                        description: The name of the parent job, which is the one in `model.fromJob` or `continueFrom.job`.
                        type: string
                      folder:
                        description: The parent job's run folder, as this job's workers see it.
                        type: string
                      claimName:
                        type: string
                        description: The parent job's PersistentVolumeClaim, if it differs from this job's.
                      storage:
                        type: string
                        description: A digest of this job's `storage`, on which the parent's `folder` and `claimName` depend.
                    required:
                    - name
                    - folder
                    type: object
                    description: The job that this one continues, which is recorded likewise.
                  activeSince:
                    format: date-time
                    type: string
                    description: The time that `activeDeadlineSeconds` counts from.
                  queuedSince:
                    format: date-time
                    type: string
                    description: Since when the job has waited for Kueue. That time does not count towards `activeDeadlineSeconds`.
                  shortSince:
                    format: date-time
                    type: string
                    description: Since when the job's pods have held some nodes or some of a quota, but too little to train.
                  chartDefaults:
                    type: string
                    description: A digest of the chart's settings that the job's waiting pods were made from.
                  meteredAt:
                    format: date-time
                    type: string
                    description: The time up to which `status.usage.gpuSeconds` has been counted.
                  meteredGpus:
                    default: 0
                    description: The number of GPUs that the job's pods held at that time.
                    type: integer
                  savedAt:
                    format: date-time
                    type: string
                    description: When the newest checkpoint was first reported.
                  group:
                    description: The process group of the attempt that is under way.
                    properties:
                      members:
                        description: The names of the attempt's pods, by node rank. The first is the leader, which runs rank 0.
                        items:
                          type: string
                        type: array
                      leader:
                        description: The leader's address, at which the ranks rendezvous.
                        type: string
                      what:
                        description: A digest of the spec's fields that say what the attempt trains.
                        type: string
                      how:
                        description: A digest of the spec's fields that say how the attempt runs.
                        type: string
                      order:
                        default: run
                        description: The operator's order to the attempt's node agents. `run` trains, `drain` saves and stops, and `abort` stops at once.
                        enum:
                        - run
                        - drain
                        - abort
                        type: string
                      cause:
                        description: Why the attempt is ending, as far as is known.
                        properties:
                          kind:
                            description: The kind of cause, which decides whether it counts as a preemption, as a failure or as neither.
                            enum:
                            - Requested
                            - Preemption
                            - Failure
                            - Invalid
                            - Waiting
                            type: string
                          reason:
                            description: The cause in one CamelCase word.
                            type: string
                          message:
                            description: The cause in a sentence.
                            type: string
                        required:
                        - kind
                        - reason
                        - message
                        type: object
                      deadline:
                        format: date-time
                        type: string
                        description: When the operator gives up on the attempt's pods that have not stopped.
                      resumed:
                        default: false
                        description: Whether the steps that this attempt has to do again have been added to `status.lostSteps`.
                        type: boolean
                      notices:
                        default: 0
                        description: How many of the leader's warnings have become events.
                        type: integer
                      stepDowns:
                        default: 0
                        description: How many times `auto` steps down from its first choice to leaner memory settings in this attempt.
                        type: integer
                      canStepDown:
                        default: false
                        description: Whether the workers have leaner settings left, should they run out of memory.
                        type: boolean
                    required:
                    - members
                    - leader
                    - what
                    - how
                    type: object
                  setback:
                    description: The cause that the job is recovering from.
                    properties:
                      kind:
                        description: The kind of cause, which decides whether it counts as a preemption, as a failure or as neither.
                        enum:
                        - Requested
                        - Preemption
                        - Failure
                        - Invalid
                        - Waiting
                        type: string
                      reason:
                        description: The cause in one CamelCase word.
                        type: string
                      message:
                        description: The cause in a sentence.
                        type: string
                    required:
                    - kind
                    - reason
                    - message
                    type: object
                  retryAt:
                    format: date-time
                    type: string
                    description: When the present back-off ends, so that the next attempt may start.
                  refillAt:
                    format: date-time
                    type: string
                    description: When the operator tries again to replace a pod that exited before it could join the attempt.
                  settledAt:
                    format: date-time
                    type: string
                    description: When an elastic job stops waiting for more pods, and starts or regroups with those that are ready.
                  suspects:
                    default: []
                    description: 'The records for node exclusion: the nodes that have lately failed the job or gone silent.'
                    items:
                      description: A node that has failed the job or gone silent, and may be excluded for that.
                      properties:
                        node:
                          description: The Kubernetes node's name.
                          type: string
                        failures:
                          default: 0
                          description: How many of the job's failures began on the node.
                          type: integer
                        avoided:
                          default: false
                          description: Whether the node is excluded, so that the job's new pods are kept off it.
                          type: boolean
                        lacksGpus:
                          default: false
                          description: Whether a pod on the node could not use the GPUs that it asked for.
                          type: boolean
                        until:
                          description: When the operator forgets this record of the node.
                          format: date-time
                          type: string
                      required:
                      - node
                      - until
                      type: object
                    type: array
                  fruitlessPreemptions:
                    default: 0
                    description: The number of preemptions since the last new checkpoint or edit.
                    type: integer
                  waits:
                    default: 0
                    description: The number of tries since the last new checkpoint or edit that found storage, the Hub or a node unavailable.
                    type: integer
                  revivals:
                    default: 0
                    description: The number of times that an edit has started the job again after it had failed.
                    type: integer
                  steppedDown:
                    properties:
                      times:
                        description: How often the job has run out of memory and gone on with leaner settings.
                        type: integer
                      under:
                        description: A digest of the fields that decide the memory use. Once one of them is edited, `auto` chooses afresh.
                        type: string
                    required:
                    - times
                    - under
                    type: object
                    description: How far `auto` has stepped down to leaner settings after running out of memory.
                  clock:
                    properties:
                      since:
                        description: When the first step began, in Unix seconds, moved later by the time that the job has spent suspended.
                        type: number
                      inheritedSeconds:
                        description: The seconds of training steps that the run folder already held when this job began.
                        type: number
                      suspendedAt:
                        type: number
                        description: When the present suspension began, in Unix seconds.
                    required:
                    - since
                    - inheritedSeconds
                    type: object
                    description: The times that `status.goodput` is measured from.
                type: object
                description: The operator's own records, which it keeps between reconciles. Their form may change between releases.
            type: object
            default: {}
            description: The job's state and progress, as the operator has observed them.
        required:
        - spec
        type: object
        x-kubernetes-validations:
        - rule: '!has(oldSelf.status) || !has(oldSelf.status.runId) || (has(self.spec.model) == has(oldSelf.spec.model) && (!has(self.spec.model) || self.spec.model == oldSelf.spec.model))'
          fieldPath: .spec.model
          message: spec.model is fixed because training has begun; to train something else, use a new job name, with continueFrom to go on from this job's checkpoint
        - rule: '!has(oldSelf.status) || !has(oldSelf.status.runId) || (has(self.spec.data) == has(oldSelf.spec.data) && (!has(self.spec.data) || self.spec.data == oldSelf.spec.data))'
          fieldPath: .spec.data
          message: spec.data is fixed because training has begun; to train something else, use a new job name, with continueFrom to go on from this job's checkpoint
        - rule: '!has(oldSelf.status) || !has(oldSelf.status.runId) || (has(self.spec.method) == has(oldSelf.spec.method) && (!has(self.spec.method) || self.spec.method == oldSelf.spec.method))'
          fieldPath: .spec.method
          message: spec.method is fixed because training has begun; to train something else, use a new job name, with continueFrom to go on from this job's checkpoint
        - rule: '!has(oldSelf.status) || !has(oldSelf.status.runId) || (has(self.spec.dpo) == has(oldSelf.spec.dpo) && (!has(self.spec.dpo) || self.spec.dpo == oldSelf.spec.dpo))'
          fieldPath: .spec.dpo
          message: spec.dpo is fixed because training has begun; to train something else, use a new job name, with continueFrom to go on from this job's checkpoint
        - rule: '!has(oldSelf.status) || !has(oldSelf.status.runId) || (has(self.spec.grpo) == has(oldSelf.spec.grpo) && (!has(self.spec.grpo) || self.spec.grpo == oldSelf.spec.grpo))'
          fieldPath: .spec.grpo
          message: spec.grpo is fixed because training has begun; to train something else, use a new job name, with continueFrom to go on from this job's checkpoint
        - rule: '!has(oldSelf.status) || !has(oldSelf.status.runId) || (has(self.spec.kto) == has(oldSelf.spec.kto) && (!has(self.spec.kto) || self.spec.kto == oldSelf.spec.kto))'
          fieldPath: .spec.kto
          message: spec.kto is fixed because training has begun; to train something else, use a new job name, with continueFrom to go on from this job's checkpoint
        - rule: '!has(oldSelf.status) || !has(oldSelf.status.runId) || (has(self.spec.distill) == has(oldSelf.spec.distill) && (!has(self.spec.distill) || self.spec.distill == oldSelf.spec.distill))'
          fieldPath: .spec.distill
          message: spec.distill is fixed because training has begun; to train something else, use a new job name, with continueFrom to go on from this job's checkpoint
        - rule: '!has(oldSelf.status) || !has(oldSelf.status.runId) || (has(self.spec.lora) == has(oldSelf.spec.lora) && (!has(self.spec.lora) || self.spec.lora == oldSelf.spec.lora))'
          fieldPath: .spec.lora
          message: spec.lora is fixed because training has begun; to train something else, use a new job name, with continueFrom to go on from this job's checkpoint
        - rule: '!has(oldSelf.status) || !has(oldSelf.status.runId) || (has(self.spec.training) == has(oldSelf.spec.training) && (!has(self.spec.training) || self.spec.training == oldSelf.spec.training))'
          fieldPath: .spec.training
          message: spec.training is fixed because training has begun; to train something else, use a new job name, with continueFrom to go on from this job's checkpoint
        - rule: '!has(oldSelf.status) || !has(oldSelf.status.runId) || (has(self.spec.storage) == has(oldSelf.spec.storage) && (!has(self.spec.storage) || self.spec.storage == oldSelf.spec.storage))'
          fieldPath: .spec.storage
          message: spec.storage is fixed because training has begun; to train something else, use a new job name, with continueFrom to go on from this job's checkpoint
        - rule: '!has(oldSelf.status) || !has(oldSelf.status.runId) || (has(self.spec.continueFrom) == has(oldSelf.spec.continueFrom) && (!has(self.spec.continueFrom) || self.spec.continueFrom == oldSelf.spec.continueFrom))'
          fieldPath: .spec.continueFrom
          message: spec.continueFrom is fixed because training has begun; to train something else, use a new job name, with continueFrom to go on from this job's checkpoint
        - rule: '!has(oldSelf.status) || !has(oldSelf.status.runId) || (has(self.spec.code) == has(oldSelf.spec.code) && (!has(self.spec.code) || self.spec.code == oldSelf.spec.code))'
          fieldPath: .spec.code
          message: spec.code is fixed because training has begun; to train something else, use a new job name, with continueFrom to go on from this job's checkpoint
