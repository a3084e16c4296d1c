"""TorchRec's prefetching pipeline, for the CPU as well."""

from typing import Any

from torchrec.distributed.train_pipeline import PrefetchTrainPipelineSparseDist


class TrainPipeline(PrefetchTrainPipelineSparseDist):  # type: ignore[misc]
    """Reads the next batch's rows during this batch's backward pass and optimizer step.

    It takes the arguments of TorchRec's pipelines: `TrainPipeline(model, optimizer, device)`.
    """

    def _prefetch(self, context: Any) -> None:
        if self._data_dist_stream is not None:
            super()._prefetch(context)
            return
        # Without streams TorchRec skips this stage, and then fails in the forward pass.
        for module in self._pipelined_modules:
            name = module.forward.name
            features = context.input_dist_tensors_requests.pop(name).wait()
            own = context.module_contexts_post_prefetch[name] = context.module_contexts.pop(name)
            context.module_input_post_prefetch[name] = features
            module.prefetch(dist_input=features, ctx=own)
