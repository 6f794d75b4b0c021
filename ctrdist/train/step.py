"""One step of training, the same on CPU and CUDA and for any number of workers."""

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, mse_loss

from ctrdist.allocator import reuse_freed_memory
from ctrdist.config.job import Job
from ctrdist.data.encoder import Layout
from ctrdist.model.network import Network
from ctrdist.train import runtime
from ctrdist.train.clock import Clock
from ctrdist.train.feed import Fed
from ctrdist.train.optimizers import dense_optimizer
from ctrdist.train.shard import Shard, whole
from ctrdist.train.tables import Tables


class Trainer:
    """Holds a worker's state. Every worker must make the same calls, in the same order."""

    def __init__(
        self, job: Job, layout: Layout, device: torch.device, label_mean: float = 0.5, rows: int = 0
    ) -> None:
        self.job, self.device, self.clock = job, device, Clock(device)
        reuse_freed_memory()
        self.rank, self.world = dist.get_rank(), dist.get_world_size()
        bf16 = torch.tensor(float(runtime.uses_bf16(job, device)), device=device)
        dist.all_reduce(bf16, dist.ReduceOp.MIN)
        self.bf16, self.compiled = bool(bf16), runtime.compiles(job, rows, device)
        self.network = Network(job, layout, label_mean).to(device)
        self.tables = Tables(job, layout, self.network.widths, device, self.bf16)
        self.optimizer = dense_optimizer(job, self.network, self.tables.replicated.values())
        self.totals = torch.zeros(4, dtype=torch.float64, device=device)
        """Loss and weight since they were last taken; rows trained and rows skipped, ever."""
        self.last_inputs: tuple[Tensor, ...] = ()
        self._parameters = [p for p in self.network.parameters() if p.requires_grad]
        self._statistics = [b for b in self.network.buffers() if b.is_floating_point()]
        cuda = device.type == "cuda"
        self._generator = (
            torch.cuda.default_generators[device.index] if cuda else torch.default_generator
        )
        # On CUDA a bad batch is masked, so that the host need not wait. These can't be masked.
        self._masks = cuda and job.train.optimizer == "adam" and job.tables.optimizer != "adam"
        self._fast_loss = runtime.compiled(self._loss, device) if self.compiled else self._loss

    def step(self, fed: Fed, number: int, batch_rows: int, rate_factor: float = 1) -> None:
        """Trains on step `number`, counted from 0, whose batch has so many rows in all."""
        self.tables.set_rate(rate_factor)
        self.tables.set_steps_taken(number)
        self._generator.manual_seed(hash((self.job.train.seed, number, self.rank)))
        looked_up = self._look_up(fed)
        statistics = [statistic.clone() for statistic in self._statistics]
        sums, dense, sparse = self._gradients(fed, looked_up, self.world / batch_rows)
        self.clock.lap("dense")
        sums, dense, averaged = self._reduce(sums, dense, len(fed.labels) / batch_rows)
        norm = (torch.nn.utils.get_total_norm(dense).square() + sums[3] / self.world**2).sqrt()
        sound = (norm + sums[0]).isfinite()
        for live, new, old in zip(self._statistics, averaged, statistics, strict=True):
            live.copy_(torch.where(sound, new, old))
        self.totals[:3] += torch.where(sound, sums[:3], 0)
        self.totals[3] += ~sound * sums[2]
        self.clock.lap("exchange")
        if self._masks:
            sparse = [torch.where(sound, gradient, 0) for gradient in sparse]
            self.optimizer.found_inf = (~sound).float()  # type: ignore[attr-defined]
        elif not sound:
            return
        if limit := self.job.train.clip_norm:
            torch._foreach_mul_(dense + sparse, torch.where(norm > limit, limit / norm, 1))
        self.tables.update(looked_up, sparse, sound)
        self.clock.lap("lookup")
        for parameter, gradient in zip(self._parameters, dense, strict=True):
            parameter.grad = gradient.contiguous()
        for group in self.optimizer.param_groups:
            group["lr"] = group["full_lr"] * rate_factor
        self.optimizer.step()
        self.clock.lap("dense")

    @torch.no_grad()
    def logits(self, fed: Fed) -> Tensor:
        """Of this worker's real rows, in fp32."""
        rows = [part[: len(fed.labels)] for part in self._look_up(fed)]
        logits = self.network.eval()(fed.numbers, *rows) if len(fed.labels) else fed.labels
        self.network.train()
        return logits

    def state(self) -> list[Shard]:
        """This worker's shards of all that a checkpoint holds. Loading one writes into them."""
        named = {
            f"network/{name}": value
            for name, value in self.network.state_dict(keep_vars=True).items()
        }
        found = [whole(name, tensor) for name, tensor in named.items()]
        named |= {f"tables/{name}": weight for name, weight in self.tables.replicated.items()}
        for name, parameter in named.items():
            for key, tensor in self.optimizer.state.get(parameter, {}).items():
                found.append(whole(f"optimizer/{self.job.train.optimizer}.{key}/{name}", tensor))
        return [*found, *self.tables.shards(), whole("totals", self.totals)]

    def _look_up(self, fed: Fed) -> list[Tensor]:
        pending = self.tables.look_up(fed.context, fed.ids)
        self.clock.lap("lookup")
        looked_up = self.tables.arranged(pending.wait())
        self.clock.lap("exchange")
        return looked_up

    def _loss(
        self, labels: Tensor, weights: Tensor | None, numbers: Tensor, *rows: Tensor
    ) -> Tensor:
        with torch.autocast(self.device.type, torch.bfloat16, self.bf16):
            logits = self.network(numbers, *rows)
        loss = binary_cross_entropy_with_logits if self.network.binary else mse_loss
        losses = loss(logits, labels, reduction="none")
        return (losses if weights is None else losses * weights).sum()

    def _gradients(
        self, fed: Fed, looked_up: list[Tensor], scale: float
    ) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        """Stops at the looked-up vectors: the fused tables change as a gradient reaches them.

        The sums are of loss, weight, rows, and, for clipping, the vectors' squared gradients.
        """
        real, leaves = len(fed.labels), [part.detach().requires_grad_() for part in looked_up]
        wanted = [*self._parameters, *leaves]
        sums = torch.zeros(4, device=self.device)
        if real:
            full = real == len(leaves[0])
            inputs = (fed.numbers, *(leaves if full else [leaf[:real] for leaf in leaves]))
            if self.compiled:
                torch.compiler.cudagraph_mark_step_begin()
            loss = (self._fast_loss if full else self._loss)(fed.labels, fed.weights, *inputs)
            sums[0], sums[1], sums[2] = (
                loss.detach(),
                real if fed.weights is None else fed.weights.sum(),
                real,
            )
            gradients = list(torch.autograd.grad(loss * scale, wanted, materialize_grads=True))
            self.last_inputs = inputs
        else:
            gradients = [torch.zeros_like(tensor) for tensor in wanted]
        dense, sparse = (
            gradients[: -len(leaves)],
            [g.contiguous() for g in gradients[-len(leaves) :]],
        )
        if self.job.train.clip_norm:
            sums[3] = torch.nn.utils.get_total_norm(sparse).square()
        return sums, dense, sparse

    def _reduce(
        self, sums: Tensor, dense: list[Tensor], share: float
    ) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        """In one exchange: the total of the sums, and the means of gradients and of statistics."""
        if self.world == 1:
            return sums, [gradient.contiguous() for gradient in dense], self._statistics
        parts = [sums, *dense, *(statistic * share for statistic in self._statistics)]
        flat = torch.cat([part.flatten() for part in parts])
        flat[len(sums) : len(sums) + sum(gradient.numel() for gradient in dense)] /= self.world
        dist.all_reduce(flat)
        pieces = flat.split([part.numel() for part in parts])
        sums, *rest = (piece.view(part.shape) for piece, part in zip(pieces, parts, strict=True))
        return sums, rest[: len(dense)], rest[len(dense) :]
