"""transformers' Trainer on shardflow's loaders."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers
from transformers.trainer_pt_utils import find_batch_size

from shardflow.errors import StateError
from shardflow.hf import loaders
from shardflow.hf.evaluation import EvaluationBatches
from shardflow.hf.training import TrainingBatches
from shardflow.loader import Loader

log = logging.getLogger("shardflow")

_SAVED_AS = "shardflow"  # among the callbacks' states, and so in trainer_state.json


class Trainer(transformers.Trainer):
    """transformers' Trainer, which also takes a batched pipeline or a `Loader` as `train_dataset` and `eval_dataset`.

    A resumed run goes on at the next batch without reading the earlier ones, and evaluation counts each sample once.
    To add it to another trainer, name it first: `class Mine(shardflow.hf.Trainer, Seq2SeqTrainer)`.
    """

    _training: TrainingBatches | None = None
    _spare: TrainingBatches | None = None  # for callbacks and subclasses, once the Trainer has its own
    _trained_on: Loader | None = None
    _loaded: dict[str, Any] | None = None  # our part of the checkpoint
    _evaluation: EvaluationBatches | None = None
    _train_batch_size: int
    compute_metrics: Any

    def _preparing(self, description: str) -> Callable[[Any], Any]:
        defaults = (transformers.default_data_collator, transformers.DataCollatorWithPadding)
        is_the_users = self.data_collator not in defaults and type(self.data_collator) not in defaults
        is_the_users |= type(self.data_collator) in defaults and self.processing_class is None
        return loaders.preparing(self._get_collator_with_removed_columns(self.data_collator, description), is_the_users)

    def _training_batches(self) -> TrainingBatches:
        loader = loaders.for_training(self.train_dataset, self.args)
        size = loaders.batch_size(loader)
        if self.args.per_device_train_batch_size not in (size, type(self.args).per_device_train_batch_size):
            log.warning("per_device_train_batch_size does not apply, since the pipeline makes its own batches")
        self._train_batch_size = size or self._train_batch_size
        return TrainingBatches(loader, self._preparing("Training"), self.args.gradient_accumulation_steps)

    def get_train_dataloader(self) -> Any:
        if not loaders.is_ours(self.train_dataset):
            return super().get_train_dataloader()
        return self._spare or self._training or self._training_batches()

    def _prepare_for_training(self, *arguments: Any, **options: Any) -> Any:
        prepared = super()._prepare_for_training(*arguments, **options)
        if self._training:
            self._spare = self._training.spare()
            self.callback_handler.train_dataloader = self._spare
        return prepared

    def train(self, *arguments: Any, **options: Any) -> Any:
        if not loaders.is_ours(self.train_dataset):
            return super().train(*arguments, **options)
        training = self._training_batches()
        if training.loader is self._trained_on:
            training.start_at(0)
        self._training = training
        self._trained_on = training.loader
        try:
            return super().train(*arguments, **options)
        finally:
            self._training = None
            training.close()
            if self._spare:
                self._spare.close()
                self._spare = None

    def num_examples(self, dataloader: Any) -> int:
        if isinstance(dataloader, TrainingBatches):
            ranks = dataloader.loader._look_up_layout().world_size
            return len(dataloader) * self._train_batch_size * ranks
        return super().num_examples(dataloader)

    def get_batch_samples(self, *arguments: Any, **options: Any) -> Any:
        if self._training:
            self._training.begin_step(self.state.global_step)
        return super().get_batch_samples(*arguments, **options)

    def _save_checkpoint(self, *arguments: Any, **options: Any) -> Any:
        if self._training:
            # Callbacks that stop the run often set both flags, and it is to go on at the same place.
            is_stopped = self.control.should_epoch_stop and not self.control.should_training_stop
            self.state.stateful_callbacks[_SAVED_AS] = self._training.save(self.state.global_step, is_stopped)
        return super()._save_checkpoint(*arguments, **options)

    def _load_callback_state(self) -> None:
        """Called only at a resume."""
        self._loaded = self.state.stateful_callbacks.pop(_SAVED_AS, None) or {}
        super()._load_callback_state()

    def _init_training_state(self, max_steps: int, steps: int, epochs: int, *arguments: Any) -> tuple[int, int]:
        self._loaded = None
        done = super()._init_training_state(max_steps, steps, epochs, *arguments)
        if not self._training or self._loaded is None:
            return done
        if self.state.global_step >= max_steps:  # the Trainer would take one more step before it looked
            return epochs, 0
        if self.args.ignore_data_skip:
            self._training.start_at(self._loaded.get("epoch", done[0]))
            return self._loaded.get("epoch", done[0]), 0
        own = self._training.resume(self._loaded, self.state.global_step)
        # With no length, the Trainer must think that it is in mid-epoch, or it would stop if nothing is left of it.
        return own if self._loaded["steps_an_epoch"] else (own[0], done[1])

    def get_resumed_dataloader(self, dataloader: Any, *arguments: Any, **options: Any) -> Any:
        if not self._training:
            return super().get_resumed_dataloader(dataloader, *arguments, **options)
        if not self._training.is_resumed:
            raise StateError(f"transformers {transformers.__version__} has resumed without loading the loader's state")
        return dataloader

    def _evaluation_batches(self, data: Any, description: str) -> EvaluationBatches:
        kept: dict[int, tuple[Any, Loader]] = self.__dict__.setdefault("_evaluation_loaders", {})  # with their workers
        own = self.eval_dataset.values() if isinstance(self.eval_dataset, dict) else [self.eval_dataset]
        loader = kept[id(data)][1] if id(data) in kept else loaders.for_evaluation(data, self.args)
        if any(data is each for each in own):
            kept[id(data)] = data, loader
        return EvaluationBatches(loader, self._preparing(description), self.accelerator)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        data: Any = self.eval_dataset if eval_dataset is None or isinstance(eval_dataset, str) else eval_dataset
        data = data[eval_dataset] if isinstance(eval_dataset, str) else data
        if loaders.is_ours(data):
            return self._evaluation_batches(data, "Evaluation")
        return super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        if loaders.is_ours(test_dataset):
            return self._evaluation_batches(test_dataset, "test")
        return super().get_test_dataloader(test_dataset)

    @contextlib.contextmanager
    def _evaluating(self, batches: EvaluationBatches) -> Iterator[None]:
        averages = self.args.average_tokens_across_devices
        compute_metrics = self.compute_metrics
        self._evaluation = batches
        self.gather_function = batches.gather
        self.args.average_tokens_across_devices = False  # a repeated batch must not weigh on the others' losses
        if compute_metrics and self.args.batch_eval_metrics:
            self.compute_metrics = lambda found, compute_result: compute_metrics(found, compute_result=batches.is_last)
        try:
            yield
        finally:
            self._evaluation = None
            self.gather_function = self.accelerator.gather_for_metrics
            self.args.average_tokens_across_devices = averages
            self.compute_metrics = compute_metrics

    def evaluation_loop(self, dataloader: Any, *arguments: Any, **options: Any) -> Any:
        if not isinstance(dataloader, EvaluationBatches):
            return super().evaluation_loop(dataloader, *arguments, **options)
        with self._evaluating(dataloader):
            output = super().evaluation_loop(dataloader, *arguments, **options)
        rows, loss = dataloader.totals()
        name = options.get("metric_key_prefix", arguments[3] if len(arguments) > 3 else "eval") + "_loss"
        return output._replace(num_samples=rows, metrics=output.metrics | ({} if loss is None else {name: loss}))

    def _label_count(self, inputs: Any, rows: int) -> float:
        """What the batch's loss is the mean of."""
        count = self._get_num_items_in_batch([inputs], self.args.device)
        if count is not None:
            return float(torch.as_tensor(count).flatten()[0])
        labels = inputs.get("labels")
        return int(labels.ne(-100).sum()) if isinstance(labels, torch.Tensor) else rows

    def prediction_step(self, model: Any, inputs: Any, *arguments: Any, **options: Any) -> Any:
        if not self._evaluation:
            return super().prediction_step(model, inputs, *arguments, **options)
        rows = find_batch_size(inputs) or 1
        labels = self._label_count(inputs, rows)  # first, since a loss function may take them out
        loss, *results = super().prediction_step(model, inputs, *arguments, **options)
        self._evaluation.note(rows, loss, labels)
        return loss, *results
