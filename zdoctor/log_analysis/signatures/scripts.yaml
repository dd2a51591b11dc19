# Errors in a training script, its data and its packages. `Signature` in __init__.py describes the
# keys. Scripts often catch these, so an entry here is of the kind "common" unless it says otherwise.

# Numbers
- name: loss-scale-at-minimum
  says: Current loss scale already at minimum|Minimum loss scale reached
  kind: cause
  cause: The gradients overflowed at every loss scale, so the model itself produces inf or NaN in fp16.
  fix: train in bf16; if that is not possible, lower the learning rate and look for the batch or the layer that overflows.
- name: loss-not-finite
  says:
    - FloatingPointError. the loss is -?(nan|inf)
    - returned nan values in its
    - found (NaN|Inf) in local (grad norm|forward loss)
    - Unexpected result (nan|inf)
    - for gradients from `parameters` is non-finite
    - (Error|Exception). .{0,20}\b[Ll]oss (is|became) (NaN|nan)\b
  kind: cause
  cause: The loss or a gradient is NaN or infinite.
  fix: lower the learning rate, clip the gradients, prefer bf16 to fp16, and look for a batch with no labels or with NaN in it.
- name: output-not-finite
  says: probability tensor contains either `inf`, `nan`|Input (\w+ )?contains NaN|to satisfy the constraint Real\(\), but found invalid values|matrix contains invalid numeric entries
  cause: The values that reached a sampler, a distribution or a metric are NaN or infinite, most often because the model diverged or overflowed in fp16.
  fix: look for the first step with a NaN loss, lower the learning rate, and prefer bf16 to fp16.

# Packages
- name: binary-mismatch
  says:
    - undefined symbol. _?_?(nccl|nvJitLink|cu[a-zA-Z])
    - libcudnn\S+ undefined symbol
    - cuDNN version incompatibility
  bare: maybe
  cause: The process loaded another version of NCCL or of a CUDA library than the one that torch was built with.
  fix: take the cluster's CUDA, cuDNN and NCCL out of LD_LIBRARY_PATH, or reinstall torch so that it brings its own.
- name: binary-mismatch
  says: undefined symbol. |operator torchvision..\w+ does not exist|Couldn't load custom C\+\+ ops|compiled with different CUDA (major )?versions
  cause: A compiled package, such as flash-attn or torchvision, was built for another version of torch or of a library than the installed one.
  fix: reinstall that package for the installed torch and CUDA; to rebuild it, pass --no-build-isolation --no-cache-dir to pip.
- name: binary-mismatch
  says: version `(GLIBC|GLIBCXX|CXXABI)_[\d.]+' not found
  bare: maybe
  cause: A compiled package needs a newer C or C++ library than this node has.
  fix: build the package on this system, install an older wheel, or run in a container; for GLIBCXX, put a newer libstdc++ first on LD_LIBRARY_PATH.
- name: binary-mismatch
  says: numpy.dtype size changed|numpy.core.multiarray failed to import|_ARRAY_API not found|Numpy is not available
  cause: A compiled package was built for another major version of NumPy.
  fix: upgrade that package, or install "numpy<2".
- name: library-not-found
  says: (Error|shared libraries). .{0,200}\.so[.\d]*. cannot open shared object file
  bare: maybe
  cause: A shared library is not installed on this node, or is not on the loader's path.
  fix: install the library or load its module inside the job; if it is a CUDA library, install the package's build for torch's CUDA version.
- name: bitsandbytes-unusable
  says: CUDA Setup failed despite (GPU|CUDA) being available|bitsandbytes was compiled without GPU support|CUDA is required but not available for bitsandbytes|libbitsandbytes_\w+\.so
  cause: bitsandbytes could not load its GPU library.
  fix: upgrade bitsandbytes, and run `python -m bitsandbytes` on a GPU node to see what it lacks.
- name: import-failed
  says: cannot import name '\w+' from '(?!__main__)[\w.]+' \(\S+-packages/
  within: -packages/\S+ <module>$
  cause: One installed package imports a name that the installed version of another does not have.
  rules: [incompatible-releases]
  fix: install versions of the two that were released at about the same time; `pip check` and `zdoctor env` show known conflicts.
- name: import-failed
  says: ^(ModuleNotFoundError|ImportError)|PackageNotFoundError
  cause: A package is missing from this node's environment, or its installed version does not have the imported name.
  fix: install the package, at the version that the code was written for, in the environment that the job activates.
- name: package-too-old
  says:
    - but Transformers does not recognize this architecture
    - Tokenizer class \w+ does not exist or is not currently imported
    - data did not match any variant of untagged enum
    - '`rope_scaling` must be a dictionary with'
    - we now require users to upgrade torch
    - Feature type '\w+' not found
  cause: The model, tokenizer or dataset needs a newer version of Transformers, tokenizers, datasets or torch than the installed one.
  fix: upgrade the package that raised the error.
- name: override-out-of-date
  says: (compute_loss|training_step|_get_train_sampler|_save_checkpoint|_maybe_log_save_evaluate|get_batch_samples|create_optimizer|\.log)\(\) (got an unexpected keyword argument|takes (from \d+ to )?\d+ positional argument)
  within: transformers/trainer.py \S+$
  cause: A subclass of the Trainer overrides this method with the arguments of another version of Transformers.
  fix: give the override the arguments of the installed Trainer's method, or upgrade the package that defines it.
- name: api-mismatch
  says: (Config|Arguments|Trainer|Accelerator|Plugin|Strategy)\.__init__\(\) got an unexpected keyword argument
  cause: &keyword The installed version of this class or function does not take that argument. It is misspelled, or belongs to another version.
  rules: &versions [unknown-key, removed-key, incompatible-releases]
  fix: &pin correct the argument, or install the versions that the code was written for.
- name: api-mismatch
  says: (?<!forward\(\)) got an unexpected keyword argument
  within: -packages/(transformers|trl|peft|accelerate|deepspeed|datasets|diffusers)/\S+ \S+$
  cause: *keyword
  rules: *versions
  fix: *pin
- name: api-mismatch
  says: AttributeError. '(Trainer|Accelerator|TrainingArguments|(SFT|DPO|GRPO)(Config|Trainer))' object has no attribute|AttributeError. module '(torch|torchvision|numpy|transformers|trl|peft|accelerate|deepspeed|datasets|triton|bitsandbytes|lightning|pytorch_lightning)[\w.]*' has no attribute
  cause: The installed version of this package does not have that name. It is misspelled, or belongs to another version.
  rules: [removed-import, import-too-new, incompatible-releases]
  fix: correct the name, or install the versions that the code was written for.

# The Hugging Face Hub and other services
- name: hub-access-denied
  says: GatedRepoError|access (a )?gated repo|is a gated (repository|dataset)|Invalid user token|LocalTokenNotFoundError
  cause: The Hugging Face Hub refused access, because the job has no valid token or its account was not granted this repository.
  fix: accept the repository's terms on the Hub, and set HF_TOKEN inside the job.
- name: hub-rate-limit
  says: 429 (Client Error|Too Many Requests).*(huggingface|hf)\.co
  cause: The Hugging Face Hub limited the job's requests, as happens when every rank asks it for the same files.
  fix: &predownload download the files once before the job, into an HF_HOME that the nodes share, and set HF_HUB_OFFLINE=1.
- name: hub-unreachable
  says:
    - We couldn't connect to '
    - LocalEntryNotFoundError
    - OfflineModeIsEnabled
    - Couldn't reach '?\S+ on the Hub
    - HTTPSConnectionPool\(host='[\w.-]*(huggingface|hf)\.co'
  cause: The files are not in the cache, and this node could not download them from the Hugging Face Hub.
  fix: *predownload
- name: model-not-found
  says:
    - is not a local folder (and is not a valid model identifier|or a valid repository name)
    - Repo id must (be in the form|use alphanumeric chars)
    - Incorrect path_or_model_id
    - RepositoryNotFoundError
    - doesn't exist on the Hub or cannot be accessed
  cause: The name is neither a folder on this node nor a repository on the Hub that the job may read.
  fix: check the path from the job's working directory, inside its container; for a private repository, set HF_TOKEN.
- name: model-files-missing
  says:
    - does not appear to have (a file|files) named
    - Error no file named
    - Can't load (tokenizer|the model|the configuration|image processor|feature extractor) (for|of) '
    - Can't find 'adapter_config.json'
    - Should have a `model_type` key in its config.json
  cause: The folder or repository lacks a file that from_pretrained needs. It may hold only an adapter or a sharded checkpoint, or not be completely written.
  fix: point at a folder written by save_pretrained, with the tokenizer saved beside the model; merge a ZeRO or FSDP checkpoint first.
- name: remote-code-not-trusted
  says: trust_remote_code=True` to (allow|remove)|contains custom code which must be executed
  cause: The model or dataset comes with its own code, which is not run without consent.
  fix: read that code, and pass trust_remote_code=True.
- name: dataset-script-removed
  says: Dataset scripts are no longer supported
  cause: The dataset is built by a loading script, which datasets 4.0 and later do not run.
  fix: load a Parquet copy of the dataset, or install "datasets<4".
- name: tracker-failed
  says: api_key not configured|No API key configured|wandb\.errors\.[\w.]*(CommError|AuthenticationError)|Run initialization has timed out|wandb backend process has shutdown
  cause: Weights & Biases could not log in or reach its server from this node.
  fix: set WANDB_API_KEY inside the job, or WANDB_MODE=offline on nodes without internet access.
- name: download-failed
  says: ^urllib\.error\.URLError|^requests\.exceptions\.(Connection|ConnectTimeout|ReadTimeout|SSL|Proxy)|^httpx\.(Connect|ReadTimeout)
  cause: An HTTP request got no answer. Compute nodes often have no internet access.
  fix: download what the job needs before it starts, or set the cluster's HTTPS_PROXY; for a server of your own, check that it is up.

# Checkpoints
- name: generation-config-invalid
  says: GenerationConfig is invalid|The generation config instance is invalid
  kind: cause
  rules: [generation-config-cannot-be-saved]
  cause: The model's generation settings contradict each other. Transformers loads such a model, but raises when saving it.
  fix: correct model.generation_config as the error says. The Preflight callback finds this before step 1.
- name: wrapper-prefix-missing
  says: Missing key\(s\) in state_dict. "(module|_orig_mod)\.
  cause: The weights are loaded into a DDP or torch.compile wrapper, whose keys have a prefix, but they were saved without it.
  rules: [resume-loads-into-wrapper, wrapper-prefix-in-checkpoint]
  fix: load them into the inner model, or before wrapping it.
- name: compile-prefix-in-checkpoint
  says: Unexpected key\(s\) in state_dict. "[\w.]*_orig_mod\.
  cause: The weights were saved from a torch.compile wrapper, which adds "_orig_mod." to their keys.
  fix: save the model that was passed to torch.compile, or strip "_orig_mod." from the keys before loading.
- name: checkpoint-holds-shards
  says: copying a param with shape torch.Size\(\[0\]\)
  cause: The checkpoint has empty tensors, as happens when a ZeRO-3 or FSDP model is saved without gathering its weights.
  rules: [state-dict-holds-shards]
  fix: save through the framework, with stage3_gather_16bit_weights_on_model_save under ZeRO-3; zero_to_fp32.py recovers the weights from a DeepSpeed checkpoint.
- name: weights-not-gathered
  says: the shape in current model is torch.Size\(\[0\]\)|'weight' must be 2-D
  cause: The parameter is only a placeholder here, because ZeRO-3 or FSDP has sharded it and it was not gathered first.
  rules: [zero-init-needs-stage-3, zero3-weights-not-gathered, forward-bypasses-wrapper]
  fix: call the model through its wrapper or engine, and load weights before sharding or under GatheredParameters.
- name: checkpoint-does-not-match
  says:
    - Error\(s\) in loading state_dict for
    - size mismatch for \S+ copying a param
    - Missing key in checkpoint state_dict
    - Size mismatch between saved torch.Size
    - Trying to set a tensor of shape
    - You set `ignore_mismatched_sizes` to `False`
  cause: The checkpoint's keys or shapes are not those of the model that loads it.
  fix: build the model as it was when it was saved, with the same vocabulary size, head and adapter settings.
- name: optimizer-state-does-not-match
  says: loaded state dict (has a different number of parameter groups|contains a parameter group that doesn't match)
  cause: The saved optimizer had other parameters or groups than this one.
  fix: freeze and group the parameters as in the run that saved it, or load only the weights.
- name: checkpoint-corrupt
  says:
    - Error while deserializing header
    - PytorchStreamReader failed
    - UnpicklingError. (invalid load key|pickle data was truncated)
    - cloned a repository without having git-lfs
    - Unable to load weights from pytorch checkpoint file
  cause: The file is cut short or is not in this format, as after an interrupted save or download, or a clone without Git LFS.
  rules: [read-before-written]
  fix: compare its size with a good copy, and download it again or resume from the checkpoint before it.
- name: weights-only-load-refused
  says: Weights only load failed
  cause: Since torch 2.6, torch.load rejects by default a file that holds objects other than tensors and plain data.
  fix: if you trust the file, pass weights_only=False, or allow the class with torch.serialization.add_safe_globals.
- name: no-checkpoint-to-resume
  says: No valid checkpoint found in output directory|Can't find a valid checkpoint at|Can't find a checkpoint index
  cause: The job was told to resume, and the folder has no complete checkpoint that this node can see.
  fix: resume only if get_last_checkpoint finds one, and keep the output folder on storage that all nodes share.
- name: output-folder-not-empty
  says: already exists and is not empty|Checkpoint directory .* already exists
  cause: The output folder holds an earlier run, which the script refuses to overwrite.
  fix: resume from it, or choose another folder.
- name: shared-tensors-not-saved
  says: Some tensors share memory|trying to be saved contained shared tensors|trying to save a non contiguous tensor
  cause: safetensors cannot store tensors that share memory, such as tied weights, or that are not contiguous.
  fix: save with safetensors.torch.save_model, declare tied weights in _tied_weights_keys, or make the tensors contiguous.
- name: not-picklable
  says: "[Cc]an(no|')t (pickle|get local object)"
  cause: An object had to be pickled, for a worker process, a collective or a checkpoint, and it holds something that cannot be.
  rules: [spawn-unpicklable, checkpoint-state-unpicklable]
  fix: define functions and classes at the top level of a module, and open files, locks and connections inside the worker.
- name: not-json-serializable
  says: Object of type \w+ is not JSON serializable
  cause: A value that is written as JSON, such as a metric or a config entry, is not a plain Python value.
  fix: convert it first, with .item() or .tolist() for a tensor or a NumPy value.

# Data and tokenizers
- name: pad-token-missing
  says: tokenizer does not have a padding token|Cannot handle batch sizes > 1 if no padding token is defined|pad_token_id has to be defined
  cause: Batches must be padded, and the tokenizer or the model's config has no padding token.
  fix: set tokenizer.pad_token, and set model.config.pad_token_id to its id.
- name: chat-template-missing
  says: tokenizer.chat_template is not set|does not have a chat template
  cause: The data are conversations, and the tokenizer has no chat template, as is usual for a base model.
  fix: use the tokenizer of the instruct model, or set tokenizer.chat_template.
- name: chat-template-refuses-data
  says: jinja2.exceptions.(Template|Undefined)Error|Conversation roles must alternate|System role not supported
  cause: The chat template rejected a conversation, because of its roles, their order or a missing field.
  fix: give each message a role and a content, in the order that the template expects.
- name: assistant-mask-missing
  says: at least one example has no assistant tokens|`assistant_only_loss=True`, but the dataset is not conversational
  cause: assistant_only_loss needs conversations, and a chat template that marks the assistant's turns.
  fix: use a template with {% generation %} blocks, or a prompt-completion dataset.
- name: samples-differ-in-size
  says:
    - stack expects each tensor to be equal size
    - Unable to create tensor, you should probably activate truncation
    - each element in list of batch should be of equal size
    - expected sequence of length \d+ at dim
    - Trying to resize storage that is not resizable
  cause: Tensors of different sizes were stacked into one, as when the samples of a batch are not padded.
  fix: pad or crop them in the collate function, labels included (DataCollatorForSeq2Seq does), and drop columns of text.
- name: sample-not-collatable
  says: batch must contain tensors, numpy arrays, numbers, dicts or lists|Could not infer dtype of|too many dimensions 'str'|Can only concatenate tensors but got
  cause: A sample holds a value that cannot become a tensor, such as None, text or an image object.
  fix: convert or drop that field in the dataset, or pass a collate function that handles it.
- name: dataset-columns-missing
  says:
    - No columns in the dataset match the model's forward
    - Invalid key. \d+ is out of bounds for size 0
    - You should supply an encoding or a list of encodings
    - You (have to|must) specify (either|exactly one of) (decoder_)?input_ids
    - The batch received was empty
  cause: The model's inputs are not in the batch. The dataset is empty or not tokenized, or the Trainer removed the columns that forward does not name.
  fix: tokenize the dataset; if the collator needs the raw columns, set remove_unused_columns=False.
- name: dataset-columns-missing
  says: Column (name |to remove )?.{1,200}(not in the dataset|doesn't exist)|Unknown split "
  cause: &column The dataset has no column or split of this name.
  fix: &columns print the dataset, and rename its columns to those that the script or the trainer expects.
- name: dataset-columns-missing
  says: ^KeyError
  within: datasets/formatting/formatting.py __getitem__$
  cause: *column
  fix: *columns
- name: dataset-rows-differ
  says: pyarrow.lib.Arrow(Invalid|TypeError)|DatasetGenerationCastError|Couldn't cast (array of type|\S+. )
  cause: The data could not be put into one table. A row or file is malformed, or its columns differ from the others in name, type or length.
  fix: give every row the same fields and types; if a batched map changes the number of rows, pass remove_columns.
- name: dataset-empty
  says: num_samples should be a positive integer value, but got num_samples=0|EmptyDatasetError|Found no valid file for the classes|Couldn't find any class folder
  cause: The dataset has no samples.
  fix: check the data's path on that node, and any filter that could drop every sample.
- name: dataset-has-no-length
  says: train_dataset does not implement __len__|max_steps must be set to a positive value if dataloader does not have a length|object of type '\w*Iterable\w*' has no len|DataLoader with IterableDataset. expected unspecified
  cause: The dataset is a stream, and the job asks for its length, or for a sampler or shuffling that needs it.
  fix: set max_steps, and shuffle and shard the stream in the dataset itself.
- name: sample-unreadable
  says: UnidentifiedImageError|image file is truncated|DecompressionBombError|LibsndfileError|Failed to (open the input|decode audio)
  cause: An image or audio file is missing, damaged or in a format that the decoder does not read.
  fix: decode every file once before training, and remove those that fail.
- name: labels-missing
  says: The model did not return a loss from the inputs
  cause: The model computed no loss, because the batch has no labels.
  fix: add a labels column, or use a collator that creates it, such as DataCollatorForLanguageModeling.
- name: index-out-of-range
  says: IndexError. (index out of range in self|Target -?\d+ is out of bounds)|Class values must be smaller than num_classes
  cause: A token id, a position or a label is outside the embedding or the output layer.
  rules: [embeddings-not-resized]
  fix: compare the largest id, the sequence length and the labels with the model's sizes; labels count from 0, and -100 is ignored.
- name: batch-of-one
  says: Expected more than 1 value per channel when training
  cause: A BatchNorm layer got a batch of one sample, as the last batch of an epoch can be.
  fix: pass drop_last=True, or use SyncBatchNorm if each rank has only one sample.
- name: image-tokens-differ
  says: Image features and image tokens do not match|Mismatch in `image` token count
  cause: The text has another number of image tokens than the images need, most often because truncation cut some off.
  fix: raise or remove max_length, and put one image placeholder in the text for each image.
- name: padding-side-wrong
  says: attempting to perform batched generation with padding_side='right'
  cause: This model needs left padding when it runs with FlashAttention and its cache.
  fix: set tokenizer.padding_side to "left", or use_cache to False for training and evaluation.

# Autograd and optimizers
- name: modified-in-place
  says: has been modified by an inplace operation|is being used in an in-place operation|is a view and is being modified inplace
  cause: A tensor that autograd needs was changed in place. An optimizer step does that too, and so does DDP's broadcast of buffers in a second forward pass.
  fix: find it with torch.autograd.set_detect_anomaly(True), and use the out-of-place operation; for two forward passes under DDP, pass broadcast_buffers=False.
- name: backward-twice
  says: Trying to backward through the graph a second time
  cause: The loss depends on a tensor whose graph an earlier backward pass has freed.
  fix: detach what is carried from one step to the next, and add up the losses before one backward call.
- name: loss-not-scalar
  says: grad can be implicitly created only for scalar outputs
  cause: backward was called on a loss that has more than one element.
  fix: reduce it first, with .mean() or .sum().
- name: recomputation-differs
  says: Recomputed values for the following tensors have different metadata|A different number of tensors was saved during the original forward
  cause: Activation checkpointing ran a block again and got other shapes or dtypes, as happens with a KV cache, a random branch, or ZeRO-3 with frozen parameters.
  fix: set use_cache=False, and make the block take the same path both times; under ZeRO-3, try use_reentrant=True.
- name: gradient-reduced-twice
  says: has already been reduced. +Gradient computed twice
  cause: ZeRO got a parameter's gradient twice in one backward pass, as happens when reentrant activation checkpointing runs a block more than once.
  fix: pass use_reentrant=False, or run the block once for each backward pass.
- name: nothing-to-optimize
  says: optimizer got an empty parameter list|No inf checks were recorded
  cause: The optimizer has no parameter that gets a gradient.
  rules: [saved-adapter-is-frozen, optimizer-before-sharding]
  fix: check what is frozen, and build the optimizer from the final model; a generator of parameters can be read only once.
- name: scaler-misused
  says: unscale_\(\) (has already been called|is being called after step)|step\(\) has already been called since the last update
  cause: The gradient scaler's unscale_, step and update were called out of order, as when the gradients are clipped in every micro step.
  fix: clip and unscale once, just before the optimizer steps; in Accelerate, only if accelerator.sync_gradients.
- name: scaler-with-bf16
  says: _amp_foreach_non_finite_check_and_unscale_\w+" not implemented for 'BFloat16'
  cause: fp16's gradient scaler is on, and the trainable parameters are in bf16.
  fix: train in bf16 with no scaler, or load the trainable parameters in fp32.
- name: schedule-exhausted
  says: Tried to step \d+ times. The specified number of total steps is
  cause: The learning rate scheduler was stepped more often than its total_steps.
  rules: [scheduler-stepped-twice, schedule-runs-per-process]
  fix: compute total_steps from the optimizer steps of the whole run, and step the scheduler once for each.

# Devices, dtypes and shapes
- name: dtensor-mixed-with-tensor
  says: got mixed torch.Tensor and DTensor
  cause: An operation got both a sharded parameter and a plain tensor. The module was not sharded, or was run without the forward call that gathers it.
  rules: [forward-bypasses-wrapper]
  fix: apply fully_shard to the root too, call the model itself, and register other methods with register_fsdp_forward_method.
- name: fsdp-dtypes-differ
  says: Must flatten tensors with uniform dtype|FSDP expects uniform original parameter dtype
  cause: FSDP wraps parameters of different dtypes in one unit, as with fp32 adapters on a bf16 model.
  fix: cast the whole model to one dtype before wrapping it; with QLoRA, set bnb_4bit_quant_storage to that dtype.
- name: fsdp-parameter-replaced
  says: Cannot writeback when the (parameter|gradient) shape changes|Non-root FSDP instance's `_is_root` should not have been set
  cause: The script used or replaced a part of an FSDP model without going through its root.
  rules: [forward-bypasses-wrapper]
  fix: call only the root module, and resize or tie weights before wrapping it.
- name: meta-tensor-used
  says: Cannot copy out of meta tensor|cannot be called on meta tensors|is on the meta device, we need a `value`|some parameters are on the meta device|Tensor on device meta is not on the expected
  cause: A tensor is still on the meta device, and has no data. Its weights were never loaded, or device_map offloaded them.
  rules: [weights-left-empty]
  fix: load every weight, or call to_empty and initialize it; for training, drop device_map="auto".
- name: quantized-model-misplaced
  says: loaded in (8-bit|8-bit or 4-bit|4-bit) precision on (a different device|multiple devices)|is not supported for `[48]-bit`|cannot cast a bitsandbytes model
  cause: A quantized model stays on the device and in the dtype that it was loaded with, and the job needs it elsewhere.
  rules: [device-map-with-data-parallel]
  fix: 'load it with device_map={"": local_rank}, and do not call .to() on it.'
- name: device-mismatch
  says:
    - Expected all tensors to be on the same device
    - Input type \(torch\.\w+Tensor\) and weight type \(torch\.cuda
    - Input type \(torch\.cuda\.\w+\) and weight type \(torch\.\w+Tensor\)
    - indices should be either on cpu or on the same device
    - module must have its parameters and buffers on device
    - device_ids and output_device arguments only work with
    - DistributedDataParallel's input module must be on the same type of devices
    - Expected a '\w+' device type for generator
    - Tensors of the same index must be on the same device
    - arguments are located on different GPUs
    - '[Ee]xpected device \S+ .{0,30}but got (device )?(cuda|cpu)'
    - FSDP-managed module unexpectedly has parameters on
    - FSDP only supports single device modules
    - Calculated loss must be on the original device
    - cannot be accessed from Triton \(cpu tensor
  cause: An operation got tensors on different devices.
  rules: [one-device-for-all-ranks, device-map-with-data-parallel]
  fix: move the model and each batch to this rank's GPU, register constant tensors as buffers, and do not combine device_map="auto" with several ranks.
- name: tensor-not-on-cpu
  says: can't convert cuda.\d+ device type tensor to numpy|Can't call numpy\(\) on Tensor that requires grad|Got unsupported ScalarType BFloat16|only dense CPU tensors can be pinned
  cause: NumPy and pin_memory need a plain CPU tensor, and this one is on a GPU, in bf16 or part of a graph.
  fix: call .detach().float().cpu() before NumPy, and let the dataset return CPU tensors.
- name: dtype-mismatch
  says: FlashAttention only supports? fp16 and bf16
  cause: FlashAttention got fp32 inputs.
  fix: load the model in bf16 or fp16, or run it under autocast.
- name: dtype-mismatch
  says:
    - (must|to) have the same dtype
    - Input type \(.*\) and (weight|bias) type \(
    - "[Ee]xpected scalar type \\w+ but (found|got)"
    - Found dtype \w+ but expected
    - to have one of the following scalar types
    - result type \w+ can't be cast to the desired output type
    - requires the source and destination dtypes match
    - '" not implemented for ''\w+'''
    - expected dtype \S+ for `end` but got
  cause: An operation got a tensor in a dtype that it does not take, or tensors of different dtypes.
  rules: [inputs-not-cast]
  fix: cast floating-point inputs to the model's dtype or use autocast; token ids and class labels must be torch.long.
- name: unsafe-under-autocast
  says: are unsafe to autocast
  cause: binary_cross_entropy and BCELoss cannot run under autocast.
  fix: remove the sigmoid, and use BCEWithLogitsLoss.
- name: shape-mismatch
  says:
    - The (expanded )?size of (the )?tensor .{1,20} must match the
    - shapes cannot be multiplied
    - is invalid for input of size
    - Sizes of tensors must match except in dimension
    - Tensors must have same number of dimensions
    - Expected input batch_size \(\d+\) to match target
    - Target size \(.*\) must be the same as input size
    - to have \d+ channels, but got
    - Expected size for first two dimensions of batch2
    - Given normalized_shape=
    - The shape of the mask .* does not match
    - doesn't match the broadcast shape
    - shape mismatch. (value tensor|indexing tensors)
    - Expected target size \[
    - Dimension out of range \(expected
    - too many indices for tensor of dimension
    - cannot reshape tensor of 0 elements
    - but expected shape compatible with
    - operands could not be broadcast together
    - could not broadcast input array from shape
    - cannot reshape array of size
    - Found input variables with inconsistent numbers of samples
  cause: A tensor does not have the shape that this operation needs.
  fix: print the shapes at the last frame in your code. If earlier steps ran, look for a smaller last batch or a sequence that is longer than the model allows.
- name: tensor-not-contiguous
  says: view size is not compatible with input tensor's size and stride|\b(Tensors?|\w*input|weight) must be contiguous
  cause: The operation needs a contiguous tensor, and got a transposed or sliced one.
  fix: call .contiguous() first, or use reshape instead of view.
- name: not-deterministic
  says: does not have a deterministic implementation|you must set an environment variable before running your PyTorch application. CUBLAS_WORKSPACE_CONFIG
  cause: Deterministic algorithms are required, and this operation has none as it is set up.
  fix: pass warn_only=True to torch.use_deterministic_algorithms; for cuBLAS, set CUBLAS_WORKSPACE_CONFIG=:4096:8.
- name: compile-failed
  says: ^torch\._(dynamo|inductor)\.exc\.
  cause: torch.compile failed on this model.
  fix: run without torch.compile to see whether the model itself works, and exclude the failing function with torch.compiler.disable.

# Trainers and processes
- name: monitored-metric-missing
  says: Early stopping conditioned on metric|could not find the monitored key|ReduceLROnPlateau conditioned on metric
  cause: A callback or a scheduler monitors a metric that has not been logged when it runs.
  fix: monitor one of the names that the error lists, or log the metric before it is needed.
- name: attention-not-supported
  says: does not support (Flash Attention|an attention implementation through)
  cause: This model does not have the attention implementation that the job asks for.
  fix: set attn_implementation to "sdpa" or "eager".
- name: adapter-target-unsupported
  says: Target module .* is not supported. Currently, only the following modules
  cause: target_modules matches a block or a layer type that the adapter cannot wrap.
  fix: name only linear, embedding or convolution layers, or use "all-linear".
- name: main-guard-missing
  says: An attempt has been made to start a new process before the
  cause: A spawned process imported the script, and the script started processes again.
  rules: [spawn-without-main-guard]
  fix: move the script's work under if __name__ == "__main__".
- name: lightning-misconfigured
  says: ^[\w.]*MisconfigurationException
  cause: Lightning refused the Trainer's settings or the module's hooks, for the reason in the error.
  fix: change what the error names; `zdoctor check` on the job's files finds many of these before it starts.

# Files
- name: ranks-race-on-path
  says: ^FileExistsError|^OSError. \[Errno 39\] Directory not empty
  cause: The path already exists or is still in use. An earlier run left it, or another rank created it at the same moment.
  rules: [every-rank-deletes-checkpoint]
  fix: pass exist_ok=True when creating folders, and move or delete shared ones on rank 0 only, followed by a barrier.
- name: permission-denied
  says: ^PermissionError|^OSError. \[Errno 30\] Read-only file system
  cause: The job may not access this path. In a container or on a compute node, the home folder and its caches are often read-only.
  fix: use a path that the job's user owns; HF_HOME, TRITON_CACHE_DIR and TORCH_EXTENSIONS_DIR move the caches.
- name: compile-cache-race
  says: ^(FileNotFoundError|OSError).*(\.triton/|torchinductor_)
  cause: A file vanished from Triton's or Inductor's cache, as happens when several nodes compile into one shared folder.
  fix: set TRITON_CACHE_DIR and TORCHINDUCTOR_CACHE_DIR to a disk that is local to the node.
- name: file-not-found
  says: ^FileNotFoundError|Parent directory \S+ does not exist
  cause: The path does not exist for this process.
  rules: [missing-file, read-before-written, output-folder-differs-by-rank]
  fix: check it on that node, from the job's working directory and inside its container; if another rank writes it, wait at a barrier.

# What remains is told apart by where it was raised, so these must come last.
- name: forward-missing
  says: _forward_unimplemented\(\) got an unexpected|is missing the required "forward" function
  cause: A module that has no forward method was called, such as a container or a model that only generates.
  fix: call the submodule that computes the loss, or define forward.
- name: batch-has-unknown-key
  says: forward\(\) got an unexpected keyword argument
  cause: The model's forward was given an argument that it does not take, most often a column of the batch or one that a newer trainer passes.
  fix: drop that key in the collator, or accept it in forward; under PEFT, check task_type.
- name: api-mismatch
  says: TypeError. \S+\(\) (missing \d+ required (positional|keyword-only) argument|takes (from \d+ to )?\d+ positional argument)
  within: -packages/(transformers|trl|peft|accelerate|deepspeed|datasets|diffusers|lightning|pytorch_lightning)/\S+ \S+\Z
  rules: [incompatible-releases]
  cause: A framework called a function with arguments that it does not take. Most often the function is your own callback or override, or was written for another release.
  fix: compare the function's parameters with the call in the last frame, or install the releases that the code was written for.
- name: config-key-missing
  says: ^omegaconf.errors.(Config(Attribute|Key)Error. (Missing key|Key '\S+' is not in struct)|MissingMandatoryValue)
  cause: The script reads a key that its Hydra or OmegaConf config does not have.
  fix: add the key that the error names to the config, or correct its spelling.
- name: settings-refused
  says: ^(ValueError|NotImplementedError|AssertionError). \S
  within: -packages/(transformers|trl|peft|accelerate|deepspeed|lightning|pytorch_lightning|torch/(optim|utils/data|distributed/fsdp))/\S+ (__init__|__post_init__|_?(validate|check|verify|configure|init)_\w+|_do_\w+_check)\Z
  cause: The framework checked its settings before training, and refused the one that the message names.
  rules: [invalid-value, trainer-arguments-conflict, trl-arguments-conflict]
  fix: change that setting. If the job ran before, install the release that it ran on.
- name: script-error
  says: ^(NameError|UnboundLocalError|AttributeError|TypeError|KeyError|IndexError|ZeroDivisionError|SyntaxError|IndentationError|TabError)\b|^ValueError. (too many|not enough) values to unpack
  within: (?m)^(?!<|.*(-packages/|/lib/python)).+\Z
  cause: Python raised this in the job's own code, not inside a package. That line has a bug, or got a value that it does not expect.
  fix: read the last frame in your code; `zdoctor rehearse` runs the job on CPU ranks, where you can debug it without GPUs.
